// Reads one request from a socket, head first, within the limits on size and time.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <chrono>
#include <stdexcept>
#include <string>

#include "server/http/wire/message.h"
#include "server/http/wire/site.h"
#include "server/http/wire/socket.h"

namespace nibble::http {

constexpr size_t kReadBytes = size_t{16} << 10;

// A request that breaks the protocol or a limit, and whose client can be told so.
struct ProtocolError : std::runtime_error {
  ProtocolError(int status, const std::string& reason)
      : std::runtime_error(reason), status(status) {}

  int status;
};

// Its methods throw ProtocolError, or what Socket does.
class RequestReader {
 public:
  // `incoming` holds what was read ahead, before and afterwards.
  RequestReader(Socket& socket, boost::beast::flat_buffer& incoming, const Site& site);

  boost::asio::awaitable<void> ReadHead(std::chrono::milliseconds timeout);
  // As much of the head as has been read.
  void CopyHead(Request& request) const;
  // Refuses at once a body that is announced as larger.
  void LimitBody(size_t max_bytes);
  boost::asio::awaitable<void> ReadBody(Request& request);

  bool understands_chunks() const { return parser_.get().version() >= 11; }
  bool waits_for_permission() const;  // To send its body.
  // Whether it has been read whole, and another may follow.
  bool keeps_open() const;

 private:
  boost::asio::awaitable<void> ParseSome(Socket::Deadline deadline);
  [[noreturn]] void Explain(boost::system::error_code error) const;

  Socket& socket_;
  boost::beast::flat_buffer& incoming_;
  const Site& site_;
  boost::beast::http::request_parser<boost::beast::http::string_body> parser_;
  size_t max_body_bytes_ = 0;
};

}  // namespace nibble::http
