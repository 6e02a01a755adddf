#include "server/http/wire/socket.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <boost/asio/post.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <utility>

namespace nibble::http {

namespace asio = boost::asio;

Socket::Socket(asio::ip::tcp::socket socket, const TlsContext& tls)
    : tcp_(std::make_shared<asio::ip::tcp::socket>(std::move(socket))),
      tls_(tls ? SSL_new(tls.get()) : nullptr, SSL_free),
      timer_(tcp_->get_executor()) {
  tcp_->set_option(asio::ip::tcp::no_delay(true));
  tcp_->non_blocking(true);
  if (!tls) return;
  if (!tls_ || SSL_set_fd(tls_.get(), tcp_->native_handle()) != 1) throw std::bad_alloc();
  SSL_set_accept_state(tls_.get());
}

asio::awaitable<size_t> Socket::Read(asio::mutable_buffer buffer, Deadline deadline) {
  while (true) {
    const Attempt attempt = TryRead(buffer);
    co_await Pause(attempt, deadline);
    if (attempt.num_bytes > 0) co_return attempt.num_bytes;
  }
}

asio::awaitable<size_t> Socket::Write(asio::const_buffer buffer, Deadline deadline) {
  while (true) {
    const Attempt attempt = TryWrite(buffer);
    co_await Pause(attempt, deadline);
    if (attempt.num_bytes > 0) co_return attempt.num_bytes;
  }
}

size_t Socket::ReadNow(asio::mutable_buffer buffer) { return TryRead(buffer).num_bytes; }

void Socket::EndWriting() {
  RequireOpen();
  if (tls_) SSL_shutdown(tls_.get());
  tls_.reset();
  tcp_->shutdown(asio::socket_base::shutdown_send);
}

Socket::Attempt Socket::TryRead(asio::mutable_buffer buffer) {
  RequireOpen();
  size_t count = 0;
  if (tls_) {
    ERR_clear_error();
    const int result = SSL_read_ex(tls_.get(), buffer.data(), buffer.size(), &count);
    return result == 1 ? Attempt{count} : ExplainTlsFailure();
  }
  boost::system::error_code error;
  count = tcp_->read_some(buffer, error);
  if (error && error != asio::error::would_block) throw boost::system::system_error(error);
  return {count, WaitType::wait_read};
}

Socket::Attempt Socket::TryWrite(asio::const_buffer buffer) {
  RequireOpen();
  size_t count = 0;
  if (tls_) {
    ERR_clear_error();
    const int result = SSL_write_ex(tls_.get(), buffer.data(), buffer.size(), &count);
    return result == 1 ? Attempt{count} : ExplainTlsFailure();
  }
  boost::system::error_code error;
  count = tcp_->write_some(buffer, error);
  if (error && error != asio::error::would_block) throw boost::system::system_error(error);
  return {count, WaitType::wait_write};
}

Socket::Attempt Socket::ExplainTlsFailure() {
  const int cause = SSL_get_error(tls_.get(), 0);
  if (cause == SSL_ERROR_WANT_READ) return {0, WaitType::wait_read};
  if (cause == SSL_ERROR_WANT_WRITE) return {0, WaitType::wait_write};
  if (cause == SSL_ERROR_SSL && ERR_GET_REASON(ERR_peek_error()) == SSL_R_HTTP_REQUEST) {
    tls_.reset();
    throw PlainHttpError();
  }
  throw boost::system::system_error(asio::error::connection_aborted);
}

// After a close, the descriptor that OpenSSL remembers may be another client's.
void Socket::RequireOpen() const {
  if (!tcp_->is_open()) throw boost::system::system_error(asio::error::bad_descriptor);
}

asio::awaitable<void> Socket::Pause(Attempt attempt, Deadline deadline) {
  if (attempt.num_bytes > 0) {
    co_await asio::post(tcp_->get_executor(), asio::use_awaitable);
    co_return;
  }
  timer_.expires_at(deadline);
  timer_.async_wait([weak = std::weak_ptr(tcp_)](boost::system::error_code error) {
    const auto tcp = weak.lock();
    if (tcp && !error) std::ignore = tcp->close(error);
  });
  co_await tcp_->async_wait(attempt.wait, asio::use_awaitable);
  timer_.cancel();
}

}  // namespace nibble::http
