// Renders conversations for the tests that compare with transformers. Each line of input is
// {"folder", "messages", "tools", "variables", "add_generation_prompt"}, and is
// answered by a line {"text", "data_ranges"} or {"error"}.
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>

#include "engine/base/error.h"
#include "engine/text/chat/chat_template.h"

namespace nibble {
namespace {

nlohmann::ordered_json Answer(const nlohmann::ordered_json& request) {
  try {
    const ChatTemplate chat_template = ChatTemplate::Load(request.at("folder").get<std::string>());
    const RenderedChat rendered =
        chat_template.Render({&request.at("messages"), &request.at("tools"),
                              &request.at("variables"), request.at("add_generation_prompt")});
    auto ranges = nlohmann::ordered_json::array();
    for (const ByteRange& range : rendered.data_ranges) {
      ranges.push_back({range.begin, range.end});
    }
    return {{"text", rendered.text}, {"data_ranges", ranges}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace nibble

int main() {
  try {
    for (std::string line; std::getline(std::cin, line);) {
      std::cout << nibble::Answer(nlohmann::ordered_json::parse(line)) << '\n' << std::flush;
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
