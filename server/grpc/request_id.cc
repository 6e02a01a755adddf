#include "server/grpc/request_id.h"

#include <algorithm>
#include <string>

#include "server/service/random_id.h"

namespace nibble {

void AnswerRequestId(grpc::CallbackServerContext& context) {
  constexpr const char* kKey = "x-request-id";
  constexpr size_t kMaxIdBytes = 128;
  std::string id;
  if (const auto sent = context.client_metadata().find(kKey);
      sent != context.client_metadata().end()) {
    id.assign(sent->second.begin(), sent->second.end());
  }
  const bool is_printable =
      std::all_of(id.begin(), id.end(), [](char byte) { return byte >= ' ' && byte <= '~'; });
  if (id.empty() || id.size() > kMaxIdBytes || !is_printable) id = RandomId();
  context.AddInitialMetadata(kKey, id);
}

}  // namespace nibble
