// What all the connections of one listener share.
#pragma once

#include "server/http/http_options.h"
#include "server/http/wire/message.h"
#include "server/http/wire/tls.h"
#include "server/service/quota.h"

namespace nibble::http {

struct Site {
  const HttpOptions options;
  const Handler* handler = nullptr;  // Set before the first connection.
  const TlsContext tls = options.tls ? MakeTlsContext(*options.tls) : nullptr;
  const Quota connections{options.max_connections};
  const Quota surplus_connections{kMaxSurplusConnections};
  const Quota body_bytes{options.max_held_body_bytes};
};

}  // namespace nibble::http
