#include "engine/base/ordered_json.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

namespace nibble {
namespace {

// The library's own builder has no limit on depth, and searches an ordered object from its start
// for every key, so that one large object would occupy a worker for hours.
class BoundedBuilder final : public nlohmann::json_sax<nlohmann::ordered_json> {
 public:
  using Json = nlohmann::ordered_json;

  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(number_integer_t value) override { return Add(value); }
  bool number_unsigned(number_unsigned_t value) override { return Add(value); }
  bool number_float(number_float_t value, const string_t&) override { return Add(value); }
  bool string(string_t& value) override { return Add(std::move(value)); }
  bool binary(binary_t&) override { return false; }
  bool start_array(size_t) override { return Open(); }
  bool start_object(size_t) override { return Open(); }

  // As in Python, a repeated key keeps its first place and takes its last value.
  bool key(string_t& name) override {
    Container& object = open_.back();
    object.next = object.places.try_emplace(std::move(name), object.values.size()).first->second;
    return true;
  }

  bool end_array() override { return Add(Close().values); }

  bool end_object() override {
    Container object = Close();
    std::vector<const std::string*> names(object.values.size());
    for (const auto& [name, place] : object.places) names[place] = &name;
    Json::object_t members;
    members.reserve(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      members.emplace_back(*names[i], std::move(object.values[i]));
    }
    return Add(std::move(members));
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    fault_ = {"is not valid JSON in UTF-8", position};
    return false;
  }

  Json TakeResult() { return std::move(open_.front().values.front()); }
  const JsonFault& fault() const { return fault_; }

 private:
  struct Container {
    Json::array_t values;
    std::map<std::string, size_t> places;  // Of an object's keys, in `values`.
    size_t next = 0;                       // Where the next value goes.
  };

  bool Add(Json value) {
    Container& container = open_.back();
    if (container.next == container.values.size()) container.values.emplace_back();
    container.values[container.next++] = std::move(value);
    return true;
  }

  bool Open() {
    if (open_.size() > kMaxJsonDepth) {
      fault_ = {"nests deeper than " + std::to_string(kMaxJsonDepth) + " levels"};
      return false;
    }
    open_.emplace_back();
    return true;
  }

  Container Close() {
    Container container = std::move(open_.back());
    open_.pop_back();
    return container;
  }

  std::vector<Container> open_{1};  // The first receives the whole value.
  JsonFault fault_;
};

}  // namespace

std::optional<JsonFault> ParseOrderedJson(std::string_view text, nlohmann::ordered_json& value) {
  BoundedBuilder builder;
  if (!nlohmann::ordered_json::sax_parse(text, &builder)) return builder.fault();
  value = builder.TakeResult();
  return std::nullopt;
}

}  // namespace nibble
