// The HTTP APIs and the chat page over a Service, on threads of its own.
#pragma once

#include <memory>

#include "server/http/http_options.h"

namespace nibble {

class Service;
class Tuner;

class HttpServer {
 public:
  // Serves from now on. Throws Error(kUnavailable), naming the address, if it cannot listen.
  // Without a tuner, which must outlive this, fine-tuning is off.
  HttpServer(Service& service, const HttpOptions& options, Tuner* tuner = nullptr);
  // Closes every connection. To let streams finish, call Service::Drain first.
  ~HttpServer();

  int port() const;  // The one that was chosen, if the options said 0.

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace nibble
