// Typed access to a model's JSON files. A value of the wrong type or range throws Error(kBadModel)
// with its place: "config.json: rope_scaling.factor must be a positive number".
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace nibble {

// A value, or the place of a missing one. It keeps its document alive.
class JsonNode {
 public:
  static JsonNode ReadFile(const std::filesystem::path& path);
  // A value that is not present, if there is no such file.
  static JsonNode ReadOptionalFile(const std::filesystem::path& path);
  static JsonNode Parse(const std::string& text, std::string origin);
  static JsonNode Of(std::shared_ptr<const nlohmann::json> document, std::string origin);

  // The member of an object. Every member of a value that is not present is missing.
  JsonNode operator[](const std::string& key) const;
  // This value if it is present, else the other.
  JsonNode Or(const JsonNode& other) const { return present() ? *this : other; }

  bool missing() const { return value_ == nullptr; }
  bool present() const;  // Neither missing nor null.
  bool is_list() const;
  bool is_number() const;
  bool is_string() const;

  int64_t Integer(int64_t min, int64_t max) const;
  double Number() const;
  double Positive() const;
  bool Bool() const;
  std::string String() const;

  double PositiveOr(double fallback) const { return present() ? Positive() : fallback; }
  bool BoolOr(bool fallback) const { return present() ? Bool() : fallback; }
  std::string StringOr(const std::string& fallback) const {
    return present() ? String() : fallback;
  }

  // Both are empty for a value that is not present.
  std::vector<JsonNode> Items() const;
  std::vector<std::string> Keys() const;

  [[noreturn]] void Refuse(const std::string& problem) const;
  // Refuses a string value by name, and says which are served.
  [[noreturn]] void RefuseChoice(const std::string& served) const;

 private:
  JsonNode(std::shared_ptr<const nlohmann::json> value, std::string origin, std::string place);
  [[noreturn]] void RefuseType(const std::string& wanted) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string origin_;
  std::string place_;
};

}  // namespace nibble
