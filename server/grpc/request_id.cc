#include "server/grpc/request_id.h"

#include <string>

#include "server/service/request_id.h"

namespace nibble {

std::string AnswerRequestId(grpc::CallbackServerContext& context) {
  constexpr const char* kKey = "x-request-id";
  std::string id;
  if (const auto sent = context.client_metadata().find(kKey);
      sent != context.client_metadata().end()) {
    id.assign(sent->second.begin(), sent->second.end());
  }
  id = RequestId(id);
  context.AddInitialMetadata(kKey, id);
  return id;
}

}  // namespace nibble
