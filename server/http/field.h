// A value in a request's JSON that knows its own name, so that a wrong type is refused by name. A
// null counts as absent.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace nibble::http {

// The accessors throw Error(kInvalidArgument) if the value is absent or of another type.
class Field {
 public:
  // A whole body, which must be an object and outlive this.
  explicit Field(const nlohmann::ordered_json& body);

  explicit operator bool() const { return value_ != nullptr; }
  const std::string& name() const { return name_; }
  bool IsString() const;
  bool IsNumber() const;
  bool IsArray() const;
  bool IsObject() const;
  // Whether it is the value that `json` spells.
  bool Equals(const char* json) const;

  Field operator[](const char* key) const;  // Absent if this is.
  size_t NumElements() const;
  Field Element(size_t index) const;
  std::vector<Field> Elements() const;  // None if this is absent.
  std::vector<std::pair<std::string, Field>> Members() const;

  const std::string& String() const;
  bool Bool() const;
  double Number() const;
  int Int() const;
  uint64_t Bits() const;  // A signed or unsigned 64-bit integer.
  std::vector<int32_t> Ints() const;
  std::string Dump() const;

  // Each leaves `target` alone if the value is absent.
  void Read(std::string& target) const;
  void Read(bool& target) const;
  void Read(double& target) const;
  void Read(int& target) const;
  void Read(std::optional<int>& target) const;
  void Read(std::optional<double>& target) const;

  [[noreturn]] void Refuse(const std::string& complaint) const;

 private:
  Field(const nlohmann::ordered_json* value, std::string name);

  void Require(bool holds, const char* type) const;

  const nlohmann::ordered_json* value_;
  std::string name_;
};

}  // namespace nibble::http
