// `fuzz_replay TARGET FILE...` runs inputs of the fuzzer in an ordinary build, and prints a line
// for each: "accepted", or "refused: " and why.
#include <exception>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>

#include "engine/base/error.h"
#include "tests/fuzz/targets.h"

int main(int argc, char** argv) {
  const nibble::fuzz::Target target = nibble::fuzz::FindTarget(argc > 1 ? argv[1] : "");
  for (int i = 2; i < argc; ++i) {
    try {
      std::ifstream file(argv[i], std::ios::binary);
      if (!file) throw std::runtime_error("it cannot be read");
      target(std::string(std::istreambuf_iterator<char>(file), {}));
      std::cout << "accepted\n";
    } catch (const nibble::Error& error) {
      std::cout << "refused: " << error.what() << '\n';
    } catch (const std::exception& error) {
      std::cerr << argv[i] << ": " << error.what() << '\n';
      return 1;
    }
  }
  return 0;
}
