// `dataset_driver FOLDER FILE END_TOKEN...` reads training data with a tokenizer's folder, and
// prints a line for each example: a JSON array of its sequences, each an array of [token, is
// learned].
#include <exception>
#include <iostream>
#include <string>
#include <utility>

#include "engine/text/chat/chat_template.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "engine/training/dataset.h"

namespace nibble {
namespace {

void PrintExample(const TrainingExample& example) {
  const char* opening = "[[";
  for (const TrainingSequence& sequence : example) {
    std::cout << std::exchange(opening, "],[");
    for (size_t i = 0; i < sequence.tokens.size(); ++i) {
      std::cout << (i == 0 ? "[" : ",[") << sequence.tokens[i] << ',' << sequence.learned[i] << ']';
    }
  }
  std::cout << "]]\n";
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  if (argc < 4) return 2;
  try {
    const auto tokenizer = nibble::Tokenizer::FromFolder(argv[1]);
    const auto chat_template = nibble::ChatTemplate::Load(argv[1]);
    nibble::DatasetFormat format{tokenizer, chat_template, {}, 1 << 14};
    for (int i = 3; i < argc; ++i) format.end_tokens.push_back(std::stoi(argv[i]));
    const nibble::Dataset dataset = nibble::LoadDataset(argv[2], format);
    for (const nibble::TrainingExample& example : dataset.examples) nibble::PrintExample(example);
    for (const std::string& warning : dataset.warnings) std::cerr << warning << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
