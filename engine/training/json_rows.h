// Finds the rows of a data file: JSON objects that follow each other, a line each or spread over
// many, with or without an array around them.
#pragma once

#include <cstddef>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace nibble::training {

constexpr size_t kMaxRowBytes = size_t{4} << 20;

class JsonRows {
 public:
  // `text` must outlive this.
  explicit JsonRows(std::string_view text) : rest_(text) {}

  // False at the end. Throws Error(kInvalidArgument) with a reason that line() gives the place of.
  bool Next(nlohmann::ordered_json& row);

  // Where the row that was read last, or is being read, begins. From 1.
  size_t line() const { return row_line_; }

 private:
  void SkipToRow();
  void Skip(size_t size);
  std::string DescribePlace(size_t offset) const;

  std::string_view rest_;
  size_t line_ = 1;  // Of the start of rest_.
  size_t row_line_ = 1;
  bool in_array_ = false;
};

}  // namespace nibble::training
