#include "server/service/json.h"

#include <nlohmann/json.hpp>

#include "engine/base/error.h"
#include "server/service/validate.h"

namespace nibble {
namespace {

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
  nlohmann::ordered_json value;
  if (const std::optional<JsonFault> fault = ParseOrderedJson(text, value)) {
    const std::string subject = field.empty() ? "the body" : "`" + field + "`";
    const std::string place = fault->byte ? ": see byte " + std::to_string(*fault->byte) : "";
    throw Error(ErrorKind::kInvalidArgument, subject + " " + fault->problem + place, field);
  }
  return value;
}

nlohmann::ordered_json ParseClientArray(std::string_view text, const std::string& field) {
  return ParseContainer(text, nlohmann::ordered_json::array(), field);
}

nlohmann::ordered_json ParseClientObject(std::string_view text, const std::string& field) {
  return ParseContainer(text, nlohmann::ordered_json::object(), field);
}

}  // namespace nibble
