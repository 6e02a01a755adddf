#include "engine/training/json_rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "engine/base/error.h"
#include "engine/base/ordered_json.h"

namespace nibble::training {
namespace {

[[noreturn]] void RefuseRow(const std::string& problem) {
  throw Error(ErrorKind::kInvalidArgument, problem);
}

// Up to the brace that closes the one which `text` starts with, or all of it if there is none.
std::string_view FirstObject(std::string_view text) {
  size_t depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (text[i] == '\\') ++i;
    } else if (text[i] == '{') {
      ++depth;
    } else if (text[i] == '}' && --depth == 0) {
      return text.substr(0, i + 1);
    }
  }
  return text;
}

}  // namespace

bool JsonRows::Next(nlohmann::ordered_json& row) {
  SkipToRow();
  row_line_ = line_;
  if (rest_.empty()) {
    if (in_array_) RefuseRow("the file ends before its array is closed");
    return false;
  }
  if (rest_.front() != '{') {
    RefuseRow(R"(expected a JSON object, such as {"messages": [...]})");
  }
  const std::string_view object = FirstObject(rest_.substr(0, kMaxRowBytes));
  if (const std::optional<JsonFault> fault = ParseOrderedJson(object, row)) {
    if (!fault->byte) RefuseRow("the row " + fault->problem);
    if (*fault->byte <= object.size()) {
      RefuseRow("the row is not valid JSON: see " + DescribePlace(*fault->byte - 1));
    }
    if (object.size() == rest_.size()) RefuseRow("the file ends before the row does");
    RefuseRow("the row is longer than " + std::to_string(kMaxRowBytes >> 20) + " MiB");
  }
  Skip(object.size());
  return true;
}

void JsonRows::SkipToRow() {
  // Files that were joined with `cat` have one at the start of each part.
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  while (!rest_.empty()) {
    if (rest_.starts_with(kByteOrderMark)) {
      Skip(kByteOrderMark.size());
    } else if (rest_.front() == (in_array_ ? ']' : '[')) {
      in_array_ = !in_array_;
      Skip(1);
    } else if (std::string_view(" \t\r\n,").find(rest_.front()) != std::string_view::npos) {
      Skip(1);
    } else {
      return;
    }
  }
}

void JsonRows::Skip(size_t size) {
  line_ += std::count(rest_.begin(), rest_.begin() + size, '\n');
  rest_.remove_prefix(size);
}

std::string JsonRows::DescribePlace(size_t offset) const {
  const std::string_view before = rest_.substr(0, offset);
  const size_t lines = std::count(before.begin(), before.end(), '\n');
  if (lines > 0) return "line " + std::to_string(line_ + lines);
  const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  return "its character " +
         std::to_string(1 + std::count_if(before.begin(), before.end(), starts_character));
}

}  // namespace nibble::training
