// One client's connection: reads its requests in turn and writes their responses, within limits of
// size and time. It lives on one event loop and holds no thread.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <memory>
#include <optional>
#include <string>

#include "server/http/wire/message.h"
#include "server/http/wire/request_reader.h"
#include "server/http/wire/site.h"
#include "server/http/wire/socket.h"

namespace nibble::http {

class Connection {
 public:
  Connection(boost::asio::ip::tcp::socket socket, const Site& site);

  // Ends when the connection does, by throwing if it broke or timed out.
  boost::asio::awaitable<void> Run();
  // Makes Run end soon.
  void Close();

 private:
  class Doorbell;

  // What the response must know of the request.
  struct Terms {
    bool keep_open = false;
    bool chunked = false;  // The client understands chunks.
    bool head_only = false;
    Headers headers;
  };

  // Gives the response that refuses the request, if there is one.
  boost::asio::awaitable<std::optional<Response>> Read(Request& request);
  boost::asio::awaitable<void> ReadHead(RequestReader& reader, Request& request);
  void Label(const RequestReader& reader, Request& request);
  std::optional<Response> Screen(const Request& request) const;
  boost::asio::awaitable<void> Answer(Responder& responder);
  boost::asio::awaitable<void> Flush();
  boost::asio::awaitable<void> Linger();
  void WatchForDeparture(const std::shared_ptr<Doorbell>& doorbell);
  bool ReadAhead();  // False if the client has left.
  void QueueHead(const ResponseHead& head, std::optional<size_t> content_length);
  void QueueBody(const std::string& bytes, bool is_last);

  Socket socket_;
  const Site& site_;
  const Handler& handler_;
  const HttpOptions& options_;
  Quota::Share place_;
  const bool is_surplus_;  // It is past the limit on connections.
  boost::beast::flat_buffer incoming_;
  std::string outgoing_;
  Terms terms_;
  bool in_chunks_ = false;
};

}  // namespace nibble::http
