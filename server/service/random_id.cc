#include "server/service/random_id.h"

#include <random>
#include <string_view>

namespace nibble {
namespace {

std::string RandomText(size_t size, std::string_view alphabet) {
  std::string text(size, '0');
  for (char& letter : text) letter = alphabet[RandomBits() % alphabet.size()];
  return text;
}

}  // namespace

uint64_t RandomBits() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device device;
    std::seed_seq seeds{device(), device(), device(), device()};
    return std::mt19937_64(seeds);
  }();
  return generator();
}

std::string RandomId() { return RandomText(24, "0123456789abcdef"); }

std::string RandomCallId() {
  return RandomText(9, "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz");
}

}  // namespace nibble
