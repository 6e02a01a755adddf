#include "server/service/json.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "engine/base/error.h"
#include "server/service/validate.h"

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
    fault_ = "is not valid JSON in UTF-8: see byte " + std::to_string(position);
    return false;
  }

  Json TakeResult() { return std::move(open_.front().values.front()); }
  const std::string& fault() const { return fault_; }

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
      fault_ = "nests deeper than " + std::to_string(kMaxJsonDepth) + " levels";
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
  std::string fault_;
};

nlohmann::ordered_json ParseContainer(std::string_view text, nlohmann::ordered_json empty,
                                      const std::string& field) {
  if (text.empty()) return empty;
  nlohmann::ordered_json value = ParseClientJson(text, field);
  if (value.type() != empty.type()) {
    RefuseField(field, std::string("must be a JSON ") + empty.type_name());
  }
  return value;
}

}  // namespace

nlohmann::ordered_json ParseClientJson(std::string_view text, const std::string& field) {
  BoundedBuilder builder;
  if (!nlohmann::ordered_json::sax_parse(text, &builder)) {
    const std::string subject = field.empty() ? "the body" : "`" + field + "`";
    throw Error(ErrorKind::kInvalidArgument, subject + " " + builder.fault(), field);
  }
  return builder.TakeResult();
}

nlohmann::ordered_json ParseClientArray(std::string_view text, const std::string& field) {
  return ParseContainer(text, nlohmann::ordered_json::array(), field);
}

nlohmann::ordered_json ParseClientObject(std::string_view text, const std::string& field) {
  return ParseContainer(text, nlohmann::ordered_json::object(), field);
}

}  // namespace nibble
