#include "server/http/wire/connection.h"

#include <algorithm>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cctype>
#include <charconv>
#include <chrono>
#include <mutex>
#include <utility>

namespace nibble::http {
namespace {

namespace asio = boost::asio;
namespace beast = boost::beast;
using boost::system::error_code;
using Clock = asio::steady_timer::clock_type;
using Parser = beast::http::request_parser<beast::http::string_body>;

constexpr size_t kReadBytes = size_t{16} << 10;
constexpr auto kLingerTime = std::chrono::seconds(2);

void CopyHead(const Parser::value_type& message, Request& request) {
  const std::string target(message.target());
  request.method = std::string(message.method_string());
  request.path = target.substr(0, target.find('?'));
  if (request.path.size() < target.size()) request.query = target.substr(request.path.size() + 1);
  for (const auto& field : message) {
    std::string name(field.name_string());
    for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    request.headers.emplace_back(std::move(name), std::string(field.value()));
  }
}

// Explains a failed read to the client, or throws if nobody is left to tell.
Response ExplainFault(error_code error, const Request& request, const Handler& handler,
                      const HttpOptions& options) {
  using Fault = beast::http::error;
  if (error == Fault::header_limit) {
    return handler.Refuse(
        request, 431, "the headers exceed " + std::to_string(options.max_header_bytes) + " bytes");
  }
  if (error == Fault::body_limit) {
    return handler.Refuse(request, 413,
                          "the body exceeds " + std::to_string(options.max_body_bytes) + " bytes");
  }
  const bool is_syntax = error.category() == error_code(Fault::bad_method).category() &&
                         error != Fault::end_of_stream && error != Fault::partial_message;
  if (!is_syntax) throw boost::system::system_error(error);
  return handler.Refuse(request, 400, "this is not a valid HTTP/1.1 request: " + error.message());
}

}  // namespace

// Lets any thread end the connection's wait for one response. Wakers may keep it long after that
// response, the connection and the event loop are gone; it is disconnected by then.
class Connection::Doorbell : public std::enable_shared_from_this<Doorbell> {
 public:
  explicit Doorbell(asio::steady_timer& timer) : timer_(&timer) {}

  void Ring() {
    const std::lock_guard lock(mutex_);
    if (timer_ == nullptr) return;
    asio::post(timer_->get_executor(), [self = shared_from_this()] { self->RingHere(); });
  }

  // The rest is for the connection's own thread.
  void RingHere() {
    rung_ = true;
    if (timer_ != nullptr) timer_->cancel();
  }
  struct Disconnect {
    void operator()(Doorbell* doorbell) const {
      const std::lock_guard lock(doorbell->mutex_);
      doorbell->timer_ = nullptr;
    }
  };
  bool connected() const { return timer_ != nullptr; }
  bool TakeRing() { return std::exchange(rung_, false); }

 private:
  std::mutex mutex_;
  asio::steady_timer* timer_;
  bool rung_ = false;
};

Connection::Connection(asio::ip::tcp::socket socket, const Handler& handler,
                       const HttpOptions& options)
    : stream_(std::move(socket)), handler_(handler), options_(options) {
  stream_.socket().set_option(asio::ip::tcp::no_delay(true));
  stream_.socket().non_blocking(true);
  incoming_.reserve(kReadBytes);
}

asio::awaitable<void> Connection::Run() {
  do {
    Request request;
    const std::optional<Response> refusal = co_await Read(request);
    if (refusal) {
      QueueHead(refusal->head, refusal->body.size());
      QueueBody(refusal->body, true);
      co_await Flush();
    } else {
      const std::unique_ptr<Responder> responder = handler_.Start(std::move(request));
      co_await Answer(*responder);
    }
  } while (terms_.keep_open);
  co_await Linger();
}

void Connection::Close() { stream_.close(); }

asio::awaitable<std::optional<Response>> Connection::Read(Request& request) {
  Parser parser;
  parser.header_limit(options_.max_header_bytes);
  parser.body_limit(options_.max_body_bytes);
  terms_ = {};
  error_code error;
  auto token = asio::redirect_error(asio::use_awaitable, error);

  stream_.expires_after(options_.header_timeout);
  co_await beast::http::async_read_header(stream_, incoming_, parser, token);
  CopyHead(parser.get(), request);
  terms_.headers = handler_.CommonHeaders(request);
  if (error) co_return ExplainFault(error, request, handler_, options_);
  terms_.chunked = parser.get().version() >= 11;
  terms_.head_only = request.method == "HEAD";

  std::optional<Response> refusal = handler_.Screen(request);
  if (!refusal && !parser.is_done()) {
    if (terms_.chunked &&
        beast::iequals(parser.get()[beast::http::field::expect], "100-continue")) {
      outgoing_ = "HTTP/1.1 100 Continue\r\n\r\n";
      co_await Flush();
    }
    stream_.expires_after(options_.body_timeout);
    co_await beast::http::async_read(stream_, incoming_, parser, token);
    if (error) co_return ExplainFault(error, request, handler_, options_);
    request.body = std::move(parser.get().body());
  }
  terms_.keep_open = terms_.chunked && parser.is_done() && parser.get().keep_alive();
  co_return refusal;
}

asio::awaitable<void> Connection::Answer(Responder& responder) {
  asio::steady_timer timer(stream_.get_executor());
  const auto doorbell = std::make_shared<Doorbell>(timer);
  const std::unique_ptr<Doorbell, Doorbell::Disconnect> until_the_end(doorbell.get());
  const Waker wake = [doorbell] { doorbell->Ring(); };

  Output output;
  std::string_view keep_alive;
  bool watching = false;
  // Wakes that bring nothing to write do not put it off.
  auto keep_alive_time = Clock::now() + options_.keep_alive_interval;
  while (stream_.socket().is_open()) {
    responder.Poll(output, wake);
    if (output.head) {
      QueueHead(*output.head,
                output.done ? std::optional(output.body.size()) : output.head->content_length);
      keep_alive = output.head->keep_alive;
      output.head.reset();
    }
    const Clock::time_point now = Clock::now();
    if (!output.body.empty() || now >= keep_alive_time) {
      keep_alive_time = now + options_.keep_alive_interval;
      if (output.body.empty())
        output.body = keep_alive.empty() ? responder.KeepAlive() : keep_alive;
    }
    QueueBody(output.body, output.done);
    output.body.clear();
    co_await Flush();
    if (output.done) break;

    if (!std::exchange(watching, true)) WatchForDeparture(doorbell);
    if (doorbell->TakeRing()) continue;
    error_code interrupted;
    timer.expires_at(keep_alive_time);
    co_await timer.async_wait(asio::redirect_error(asio::use_awaitable, interrupted));
    doorbell->TakeRing();
  }
  if (watching) stream_.cancel();
}

// Writing would find out only late that the client has left, and a plain reply writes nothing until
// it is whole. So the socket is read meanwhile; what it brings belongs to the next request.
void Connection::WatchForDeparture(const std::shared_ptr<Doorbell>& doorbell) {
  stream_.socket().async_wait(asio::socket_base::wait_read, [this, doorbell](error_code error) {
    if (!doorbell->connected()) return;
    if (!error) incoming_.commit(stream_.socket().read_some(incoming_.prepare(kReadBytes), error));
    const bool present = !error || error == asio::error::would_block;
    if (present && incoming_.size() <= options_.max_header_bytes + options_.max_body_bytes) {
      WatchForDeparture(doorbell);
      return;
    }
    Close();
    doorbell->RingHere();
  });
}

asio::awaitable<void> Connection::Flush() {
  for (size_t sent = 0; sent < outgoing_.size();) {
    stream_.expires_after(options_.write_timeout);
    sent += co_await stream_.async_write_some(asio::buffer(outgoing_) + sent, asio::use_awaitable);
  }
  outgoing_.clear();
  if (outgoing_.capacity() > kReadBytes) outgoing_.shrink_to_fit();
}

// Closing with bytes unread would reset the connection, and a client that is still sending would
// never see why it was refused. The read that meets the client's close, or the time limit, throws.
asio::awaitable<void> Connection::Linger() {
  stream_.socket().shutdown(asio::socket_base::shutdown_send);
  stream_.expires_after(kLingerTime);
  incoming_.clear();
  while (true) co_await stream_.async_read_some(incoming_.prepare(kReadBytes), asio::use_awaitable);
}

void Connection::QueueHead(const ResponseHead& head, std::optional<size_t> content_length) {
  const auto add = [this](std::string_view name, std::string_view value) {
    outgoing_.append(name).append(": ").append(value).append("\r\n");
  };
  const auto reason = beast::http::obsolete_reason(beast::http::int_to_status(head.status));
  outgoing_.append("HTTP/1.1 ").append(std::to_string(head.status)).append(" ");
  outgoing_.append(reason.data(), reason.size()).append("\r\n");
  for (const auto& [name, value] : head.headers) add(name, value);
  for (const auto& [name, value] : terms_.headers) add(name, value);
  in_chunks_ = !content_length && terms_.chunked;
  if (content_length) add("Content-Length", std::to_string(*content_length));
  if (in_chunks_) add("Transfer-Encoding", "chunked");
  if (!terms_.keep_open) add("Connection", "close");
  outgoing_.append("\r\n");
}

void Connection::QueueBody(const std::string& bytes, bool is_last) {
  if (terms_.head_only) return;
  if (!in_chunks_) {
    outgoing_.append(bytes);
    return;
  }
  if (!bytes.empty()) {
    char size[2 * sizeof(size_t)];
    outgoing_.append(size, std::to_chars(size, std::end(size), bytes.size(), 16).ptr);
    outgoing_.append("\r\n").append(bytes).append("\r\n");
  }
  if (is_last) outgoing_.append("0\r\n\r\n");
}

}  // namespace nibble::http
