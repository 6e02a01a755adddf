#include "server/cli/curl_example.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "engine/base/error.h"
#include "server/cli/address.h"
#include "server/cli/terminal.h"

namespace nibble {
namespace {

bool CanChat(const ChatTemplate& chat_template, const nlohmann::ordered_json& messages) {
  try {
    chat_template.Render({.messages = &messages});
    return true;
  } catch (const Error& error) {
    spdlog::warn("chat requests may fail: {}", error.what());
    return false;
  }
}

}  // namespace

std::string CurlExample(const std::string& host, int port, bool is_tls,
                        const ServiceOptions& service, const ChatTemplate& chat_template) {
  using OrderedJson = nlohmann::ordered_json;
  const OrderedJson messages = {{{"role", "user"}, {"content", "Why is the sky blue?"}}};
  const bool chat = CanChat(chat_template, messages);
  OrderedJson body = {{"model", service.model_names.front()}, {"max_tokens", 64}};
  body[chat ? "messages" : "prompt"] = chat ? messages : OrderedJson("The sky is blue because");
  const bool any_address = host == "0.0.0.0" || host == "::";
  const std::string url = (is_tls ? "https://" : "http://") +
                          HostAndPort(any_address ? "localhost" : host, port) +
                          (chat ? "/v1/chat/completions" : "/v1/completions");
  return fmt::format(
      "curl {} -H 'Content-Type: application/json'{} -d {}", ShellQuote(url),
      service.api_keys.empty() ? "" : R"( -H "Authorization: Bearer $NIBBLE_API_KEY")",
      ShellQuote(body.dump(-1, ' ', false, OrderedJson::error_handler_t::replace)));
}

}  // namespace nibble
