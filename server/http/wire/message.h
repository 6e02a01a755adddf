// HTTP as the routes see it: plain requests and responses, with no socket or Boost type.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace nibble::http {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct Request {
  std::string method;
  std::string path;  // Without the query.
  Headers headers;   // Names in lower case.
  std::string body;
  std::string query;                   // What follows the "?", as it was sent.
  std::string id;                      // From Handler::Label.
  std::shared_ptr<const void> charge;  // Counts the body against the limit on all that are held.

  // Empty when absent.
  std::string_view Header(std::string_view name) const {
    for (const auto& [key, value] : headers) {
      if (key == name) return value;
    }
    return {};
  }
};

struct ResponseHead {
  int status = 200;
  Headers headers;
  std::string_view keep_alive;  // A constant to send whenever a streamed body has been silent.
  std::optional<size_t> content_length;  // Of a streamed body, if it is known.
};

struct Response {
  ResponseHead head;
  std::string body;
};

// The part of a response that is ready. One that is whole at once goes with its length; any other
// is streamed.
struct Output {
  std::optional<ResponseHead> head;  // Set once, before or with the first bytes of the body.
  std::string body;
  bool done = false;
};

// Asks for another Poll. It may be called from any thread and at any time, and never blocks.
using Waker = std::function<void()>;

// Makes one response. It is polled on its connection's thread, first at once and then after each
// wake, but never while earlier output waits for the client. It is destroyed when the response has
// been written or the client has left.
class Responder {
 public:
  virtual ~Responder() = default;
  virtual void Poll(Output& output, const Waker& wake) = 0;
  // What to send whenever a streamed body has been silent, if the head names no constant.
  virtual std::string KeepAlive() { return {}; }
};

// Called from all of the listener's threads. Its methods must not block.
class Handler {
 public:
  virtual ~Handler() = default;

  // Gives the request its id, and returns the headers for whichever response it gets.
  virtual Headers Label(Request& request) const = 0;
  // Sees the headers alone. A response given here is sent, and the body is never read.
  virtual std::optional<Response> Screen(const Request& request) const = 0;
  virtual size_t BodyLimit(const Request& request) const = 0;  // Once it has passed the screen.
  virtual std::unique_ptr<Responder> Start(Request request) const = 0;
  // The response to a request that breaks the protocol or a limit, and so may be incomplete.
  virtual Response Refuse(const Request& request, int status, const std::string& reason) const = 0;
  // A probe is answered even past the limit on connections.
  virtual bool IsProbe(const Request& request) const = 0;
  // False once clients should take their next request elsewhere.
  virtual bool KeepsConnections() const = 0;
};

}  // namespace nibble::http
