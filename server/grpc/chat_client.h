// The other end of the gRPC API, as far as a conversation needs it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/service/client_access.h"
#include "server/service/reply.h"
#include "server/service/request.h"

namespace nibble {

struct ChatSettings {
  std::string model;  // Empty for the first that is served.
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<uint64_t> seed;
};

// Its methods throw Error with the server's reason.
class ChatClient {
 public:
  ChatClient(const std::string& address, const ClientAccess& access);
  ~ChatClient();

  std::string FindModel();

  // Gives `take` the reply's pieces. It ends early, and quietly, soon after `stop` says so.
  void Stream(const std::vector<ChatMessage>& messages, const ChatSettings& settings,
              const std::function<void(const Delta&)>& take, const std::function<bool()>& stop);

 private:
  struct Connection;
  std::unique_ptr<Connection> connection_;
};

}  // namespace nibble
