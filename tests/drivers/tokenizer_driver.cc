// Lets Python tests question the tokenizer: `tokenizer_driver MODEL` reads a JSON array of cases
// on standard input and writes an array of answers.
//
//   {"text": ...}                           -> {"ids", "ids_with_special"}
//   {"text": ..., "ranges": [[begin, end]]} -> {"ids"}, as a chat prompt
//   {"ids": [...]}                          -> {"text", "text_without_special"}
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "engine/model/open_model.h"

namespace {

nlohmann::json Answer(const nibble::Tokenizer& tokenizer, const nlohmann::json& question) {
  if (question.contains("ids")) {
    const auto ids = question.at("ids").get<std::vector<int32_t>>();
    return {{"text", tokenizer.Decode(ids, false)},
            {"text_without_special", tokenizer.Decode(ids, true)}};
  }
  const auto text = question.at("text").get<std::string>();
  if (!question.contains("ranges")) {
    return {{"ids", tokenizer.Encode(text, false)},
            {"ids_with_special", tokenizer.Encode(text, true)}};
  }
  std::vector<nibble::ByteRange> ranges;
  for (const nlohmann::json& range : question.at("ranges")) {
    ranges.push_back({range.at(0).get<size_t>(), range.at(1).get<size_t>()});
  }
  return {{"ids", tokenizer.EncodeChat(text, ranges)}};
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: tokenizer_driver MODEL\n";
    return 2;
  }
  std::ios::sync_with_stdio(false);
  const auto tokenizer = nibble::OpenTokenizer(argv[1]);
  nlohmann::json answers = nlohmann::json::array();
  for (const nlohmann::json& question : nlohmann::json::parse(std::cin)) {
    answers.push_back(Answer(tokenizer, question));
  }
  std::cout << answers;
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
