#include "server/service/keys.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <strings.h>

#include "engine/base/error.h"

namespace nibble {

KeyRing::KeyRing(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) {
    if (key.empty()) throw Error(ErrorKind::kInvalidArgument, "an API key must not be empty");
    digests_.push_back(Hash(key));
  }
}

bool KeyRing::Admits(std::string_view authorization) const {
  if (digests_.empty()) return true;
  constexpr std::string_view kScheme = "Bearer ";
  if (authorization.size() >= kScheme.size() &&
      strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) == 0) {
    authorization.remove_prefix(kScheme.size());
  }
  const Digest presented = Hash(authorization);
  bool found = false;
  for (const Digest& digest : digests_) {
    found |= CRYPTO_memcmp(digest.data(), presented.data(), digest.size()) == 0;
  }
  return found;
}

KeyRing::Digest KeyRing::Hash(std::string_view key) {
  Digest digest;
  if (!SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data())) {
    throw Error(ErrorKind::kInternal, "OpenSSL could not compute SHA-256");
  }
  return digest;
}

}  // namespace nibble
