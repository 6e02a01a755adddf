#include "server/service/keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include <algorithm>

#include "engine/base/error.h"
#include "engine/base/files.h"
#include "server/service/white_space.h"

namespace nibble {
namespace {

std::string_view WithoutScheme(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  const bool has_scheme = authorization.size() >= kScheme.size() &&
                          strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) == 0;
  return has_scheme ? authorization.substr(kScheme.size()) : authorization;
}

[[noreturn]] void RefuseKey(std::string_view authorization, const std::string& kind) {
  throw Error(ErrorKind::kUnauthenticated,
              authorization.empty() ? "an " + kind + " is needed: send `Authorization: Bearer KEY`"
                                    : "the " + kind + " is not valid");
}

// Lines end in LF, CRLF or CR.
std::vector<std::string> KeyFileLines(const std::filesystem::path& path) {
  std::vector<std::string> lines(1);
  char previous = 0;
  for (const char c : ReadTextFile(path)) {
    if (c != '\r' && c != '\n') {
      lines.back() += c;
    } else if (c == '\r' || previous != '\r') {
      lines.emplace_back();
    }
    previous = c;
  }
  return lines;
}

}  // namespace

KeyRing::KeyRing(const std::vector<std::string>& api_keys,
                 const std::vector<std::string>& admin_keys) {
  for (const std::string& key : api_keys) api_.push_back(Hash(key));
  for (const std::string& key : admin_keys) {
    admin_.push_back(Hash(key));
    if (Holds(api_, admin_.back())) {
      throw Error(ErrorKind::kInvalidArgument, "an admin key must not be an API key as well");
    }
  }
  if (Holds(api_, Hash("")) || Holds(admin_, Hash(""))) {
    throw Error(ErrorKind::kInvalidArgument, "a key must not be empty");
  }
}

void KeyRing::Check(std::string_view authorization) const {
  if (api_.empty()) return;
  const Digest presented = Hash(WithoutScheme(authorization));
  const bool is_user = Holds(api_, presented);
  const bool is_admin = Holds(admin_, presented);
  if (!is_user && !is_admin) RefuseKey(authorization, "API key");
}

void KeyRing::CheckAdmin(std::string_view authorization) const {
  if (admin_.empty()) return Check(authorization);
  const Digest presented = Hash(WithoutScheme(authorization));
  const bool is_user = Holds(api_, presented);
  if (Holds(admin_, presented)) return;
  if (!is_user) RefuseKey(authorization, "admin key");
  throw Error(ErrorKind::kPermissionDenied, "this needs the admin key, not an API key");
}

KeyRing::Digest KeyRing::Hash(std::string_view key) {
  Digest digest;
  if (!SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data())) {
    throw Error(ErrorKind::kInternal, "OpenSSL could not compute SHA-256");
  }
  return digest;
}

bool KeyRing::Holds(const std::vector<Digest>& digests, const Digest& presented) {
  bool found = false;
  for (const Digest& digest : digests) {
    found |= CRYPTO_memcmp(digest.data(), presented.data(), digest.size()) == 0;
  }
  return found;
}

std::vector<std::string> ReadKeyFile(const std::filesystem::path& path) {
  std::vector<std::string> keys;
  const std::vector<std::string> lines = KeyFileLines(path);
  for (size_t i = 0; i < lines.size(); ++i) {
    std::string_view key = TrimEnd(TrimStart(lines[i]));
    if (key.empty() || key.starts_with('#')) continue;
    const size_t space = std::min(key.find_first_of(kWhiteSpace), key.size());
    if (TrimStart(key.substr(space)).starts_with('#')) key = key.substr(0, space);
    // Quotes, commas and semicolons would be a guess: part of the key, or a list's punctuation?
    const bool is_plain =
        std::all_of(key.begin(), key.end(), [](char c) { return c > ' ' && c <= '~'; }) &&
        key.find_first_of("\"',;") == std::string_view::npos;
    if (!is_plain) {
      throw Error(ErrorKind::kInvalidArgument,
                  path.string() + ", line " + std::to_string(i + 1) +
                      ": a line must be one key of ASCII, with no space, quote, comma or " +
                      "semicolon, in a file saved as UTF-8");
    }
    keys.emplace_back(key);
  }
  // Starting without keys would let everybody in.
  if (keys.empty()) throw Error(ErrorKind::kInvalidArgument, path.string() + " holds no key");
  return keys;
}

}  // namespace nibble
