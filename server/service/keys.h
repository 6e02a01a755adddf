// Checks keys in time that tells nothing of them: neither their bytes nor their lengths.
#pragma once

#include <array>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace nibble {

// An admin key opens everything. Without API keys everybody may generate, and without admin keys
// whoever may generate may also administer.
class KeyRing {
 public:
  // Throws Error(kInvalidArgument) for an empty key, which a request without one would match, and
  // for a key of both kinds, which would make an admin of every user.
  KeyRing(const std::vector<std::string>& api_keys, const std::vector<std::string>& admin_keys);

  // `authorization` is "Bearer KEY", a bare key, or empty. Both throw Error(kUnauthenticated), and
  // the second throws Error(kPermissionDenied) for a key that is only an API key.
  void Check(std::string_view authorization) const;
  void CheckAdmin(std::string_view authorization) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest Hash(std::string_view key);
  static bool Holds(const std::vector<Digest>& digests, const Digest& presented);

  std::vector<Digest> api_;
  std::vector<Digest> admin_;
};

// The keys of a file that has one on each line, besides blank lines and "# comments". Throws
// Error(kInvalidArgument) if it has none, or a line that no header could carry, and never quotes
// it.
std::vector<std::string> ReadKeyFile(const std::filesystem::path& path);

}  // namespace nibble
