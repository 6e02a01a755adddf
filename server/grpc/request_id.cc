#include "server/grpc/request_id.h"

#include <string>

#include "server/service/request_id.h"

namespace nibble {

void AnswerRequestId(grpc::CallbackServerContext& context) {
  constexpr const char* kKey = "x-request-id";
  std::string id;
  if (const auto sent = context.client_metadata().find(kKey);
      sent != context.client_metadata().end()) {
    id.assign(sent->second.begin(), sent->second.end());
  }
  context.AddInitialMetadata(kKey, RequestId(id));
}

}  // namespace nibble
