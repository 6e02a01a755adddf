#include "engine/cache/prefix_keys.h"

#include <openssl/evp.h>

#include <memory>

#include "engine/base/error.h"

namespace nibble {

PageKey ChainKey(const PageKey& parent, std::span<const std::byte> bytes) {
  // Fetched once: looking the algorithm up costs more than hashing a page.
  static const EVP_MD* const sha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  PageKey key;
  if (!context || !EVP_DigestInit_ex(context.get(), sha256, nullptr) ||
      !EVP_DigestUpdate(context.get(), parent.data(), sizeof(parent)) ||
      !EVP_DigestUpdate(context.get(), bytes.data(), bytes.size()) ||
      !EVP_DigestFinal_ex(context.get(), reinterpret_cast<unsigned char*>(key.data()), nullptr)) {
    throw Error(ErrorKind::kInternal, "OpenSSL could not compute a SHA-256 for the prefix cache");
  }
  return key;
}

// No page has the parent zero or an adapter's digest, so no salt can stand in for a prefix.
PrefixKeys::PrefixKeys(std::string_view salt, const PageKey& adapter, int page_size)
    : page_size_(page_size), root_(ChainKey(adapter, std::as_bytes(std::span(salt)))) {}

void PrefixKeys::Extend(std::span<const int32_t> tokens) {
  while ((keys_.size() + 1) * page_size_ <= tokens.size()) {
    const auto page = tokens.subspan(keys_.size() * page_size_, page_size_);
    keys_.push_back(ChainKey(keys_.empty() ? root_ : keys_.back(), std::as_bytes(page)));
  }
}

}  // namespace nibble
