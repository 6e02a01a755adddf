// A connection's bytes, in plain text or through TLS, with a deadline on every wait.
//
// OpenSSL works on the descriptor itself. Asio's own TLS stream would hold 70 KB of buffers for
// each connection, and could not look for a client's departure in the middle of a write.
#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <memory>

#include "server/http/wire/tls.h"

struct ssl_st;

namespace nibble::http {

// For one event loop's thread, which must block SIGPIPE.
class Socket {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  // The client wrote plain HTTP to a TLS port. The socket is plain from then on, for telling it so.
  struct PlainHttpError : std::exception {};

  // A null `tls` is plain text. The handshake is part of the first read.
  Socket(boost::asio::ip::tcp::socket socket, const TlsContext& tls);

  // Each moves at least one byte, and lets other connections have a turn. Each throws once the
  // client has left or the deadline has passed.
  boost::asio::awaitable<size_t> Read(boost::asio::mutable_buffer buffer, Deadline deadline);
  boost::asio::awaitable<size_t> Write(boost::asio::const_buffer buffer, Deadline deadline);
  // Never waits, and gives 0 if nothing has come. Throws once the client has left.
  size_t ReadNow(boost::asio::mutable_buffer buffer);

  // Tells the client that nothing follows. What is read afterwards is not deciphered.
  void EndWriting();

  // For waiting, cancelling and closing; not for bytes.
  boost::asio::ip::tcp::socket& tcp() { return *tcp_; }

 private:
  using WaitType = boost::asio::socket_base::wait_type;

  // One attempt: how many bytes it moved, or if none, what to wait for.
  struct Attempt {
    size_t num_bytes = 0;
    WaitType wait = WaitType::wait_read;
  };

  Attempt TryRead(boost::asio::mutable_buffer buffer);
  Attempt TryWrite(boost::asio::const_buffer buffer);
  Attempt ExplainTlsFailure();
  void RequireOpen() const;
  boost::asio::awaitable<void> Pause(Attempt attempt, Deadline deadline);

  std::shared_ptr<boost::asio::ip::tcp::socket> tcp_;  // The timer may fire after this has gone.
  std::unique_ptr<ssl_st, void (*)(ssl_st*)> tls_;
  boost::asio::steady_timer timer_;
};

}  // namespace nibble::http
