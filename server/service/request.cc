#include "server/service/request.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "server/service/json.h"

namespace nibble {

std::string ToolsJson(const std::vector<Tool>& tools) {
  using nlohmann::ordered_json;
  ordered_json list = ordered_json::array();
  for (const Tool& tool : tools) {
    ordered_json function = {{"name", tool.name}, {"description", tool.description}};
    if (!tool.parameters.empty()) {
      function["parameters"] = ParseClientJson(tool.parameters, "tools");
    }
    if (tool.strict) function["strict"] = true;
    list.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return list.dump(-1, ' ', false, ordered_json::error_handler_t::replace);
}

}  // namespace nibble
