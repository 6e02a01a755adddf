#include "server/http/assets.h"

#include <string>

#include "engine/base/error.h"

namespace nibble::http {
namespace {

struct Asset {
  std::string_view name;
  std::string_view text;
};

constexpr Asset kAssets[] = {
#include "embedded_files.inc"
};

// The page runs its own files and calls its own server, and nothing else. Trusted types make the
// browser refuse any string as markup, so that a model's text cannot become some by mistake.
constexpr char kContentSecurityPolicy[] =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

const char* MediaTypeOf(std::string_view name) {
  if (name.ends_with(".html")) return "text/html; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".svg")) return "image/svg+xml";
  if (name.ends_with(".json")) return "application/json";
  return "text/plain; charset=utf-8";
}

}  // namespace

Response AssetResponse(std::string_view name) {
  for (const Asset& asset : kAssets) {
    if (asset.name != name) continue;
    return {{.headers = {{"Content-Type", MediaTypeOf(name)},
                         {"Content-Security-Policy", kContentSecurityPolicy},
                         {"X-Content-Type-Options", "nosniff"},
                         {"Cache-Control", "no-cache"}}},  // An upgrade replaces them all at once.
            std::string(asset.text)};
  }
  throw Error(ErrorKind::kNotFound, "there is no file " + std::string(name));
}

}  // namespace nibble::http
