#include "server/http/wire/connection.h"

#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/beast/http/status.hpp>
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

// A client that is still sending is heard out while it pauses no longer than the first, and for no
// longer in all than the second.
constexpr auto kLingerPause = std::chrono::seconds(2);
constexpr auto kLingerTime = std::chrono::seconds(30);
constexpr std::chrono::milliseconds kSurplusHeaderTimeout = std::chrono::seconds(2);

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

Connection::Connection(asio::ip::tcp::socket socket, const Site& site)
    : socket_(std::move(socket), site.tls),
      site_(site),
      handler_(*site.handler),
      options_(site.options),
      place_(site.connections),
      is_surplus_(!place_.GrowTo(1)) {}

asio::awaitable<void> Connection::Run() {
  Quota::Share surplus_place(site_.surplus_connections);
  if (is_surplus_ && !surplus_place.GrowTo(1)) co_return;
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

void Connection::Close() {
  error_code ignored;
  std::ignore = socket_.tcp().close(ignored);
}

asio::awaitable<std::optional<Response>> Connection::Read(Request& request) {
  RequestReader reader(socket_, incoming_, site_);
  terms_ = {};
  std::optional<Response> refusal;
  try {
    co_await ReadHead(reader, request);
    refusal = Screen(request);
    if (!refusal) {
      reader.LimitBody(handler_.BodyLimit(request));
      if (reader.waits_for_permission()) {
        outgoing_ = "HTTP/1.1 100 Continue\r\n\r\n";
        co_await Flush();
      }
      co_await reader.ReadBody(request);
    }
    terms_.keep_open = reader.keeps_open() && !is_surplus_;
  } catch (const ProtocolError& error) {
    refusal = handler_.Refuse(request, error.status, error.what());
  }
  co_return refusal;
}

// Even the refusal of a broken head has the common headers.
asio::awaitable<void> Connection::ReadHead(RequestReader& reader, Request& request) {
  const auto timeout = is_surplus_ ? kSurplusHeaderTimeout : options_.header_timeout;
  try {
    co_await reader.ReadHead(timeout);
  } catch (const ProtocolError&) {
    Label(reader, request);
    throw;
  }
  Label(reader, request);
  terms_.chunked = reader.understands_chunks();
  terms_.head_only = request.method == "HEAD";
}

void Connection::Label(const RequestReader& reader, Request& request) {
  reader.CopyHead(request);
  terms_.headers = handler_.Label(request);
}

std::optional<Response> Connection::Screen(const Request& request) const {
  if (!is_surplus_ || handler_.IsProbe(request)) return handler_.Screen(request);
  return handler_.Refuse(request, 429,
                         "the server is at its limit of " +
                             std::to_string(options_.max_connections) +
                             " connections; try again later");
}

asio::awaitable<void> Connection::Answer(Responder& responder) {
  asio::steady_timer timer(socket_.tcp().get_executor());
  const auto doorbell = std::make_shared<Doorbell>(timer);
  const std::unique_ptr<Doorbell, Doorbell::Disconnect> until_the_end(doorbell.get());
  const Waker wake = [doorbell] { doorbell->Ring(); };

  Output output;
  std::string_view keep_alive;
  bool watching = false;
  // Wakes that bring nothing to write do not put it off.
  auto keep_alive_time = Clock::now() + options_.keep_alive_interval;
  while (socket_.tcp().is_open()) {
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
      if (output.body.empty()) {
        output.body = keep_alive.empty() ? responder.KeepAlive() : keep_alive;
      }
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
  if (watching) socket_.tcp().cancel();
}

// Writing would find out only late that the client has left, and a plain reply writes nothing until
// it is whole. So the socket is read meanwhile; what it brings belongs to the next request. A
// client that sends far ahead is left to wait.
void Connection::WatchForDeparture(const std::shared_ptr<Doorbell>& doorbell) {
  const bool has_room = incoming_.size() <= kUnmeteredRequestBytes;
  const auto event = has_room ? asio::socket_base::wait_read : asio::socket_base::wait_error;
  socket_.tcp().async_wait(event, [this, doorbell, has_room](error_code error) {
    if (!doorbell->connected()) return;
    if (!error && has_room && ReadAhead()) return WatchForDeparture(doorbell);
    Close();
    doorbell->RingHere();
  });
}

bool Connection::ReadAhead() {
  try {
    incoming_.commit(socket_.ReadNow(incoming_.prepare(kReadBytes)));
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

asio::awaitable<void> Connection::Flush() {
  for (size_t sent = 0; sent < outgoing_.size();) {
    const Socket::Deadline deadline = Clock::now() + options_.write_timeout;
    sent += co_await socket_.Write(asio::buffer(outgoing_) + sent, deadline);
  }
  outgoing_.clear();
  if (outgoing_.capacity() > kReadBytes) outgoing_.shrink_to_fit();
}

// Closing with bytes unread would reset the connection, and a client that is still sending would
// never see why it was refused. The read that meets the client's close, or its deadline, throws.
asio::awaitable<void> Connection::Linger() {
  socket_.EndWriting();
  incoming_.clear();
  for (const auto end = Clock::now() + kLingerTime; Clock::now() < end;) {
    co_await socket_.Read(incoming_.prepare(kReadBytes), Clock::now() + kLingerPause);
  }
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
  terms_.keep_open = terms_.keep_open && handler_.KeepsConnections();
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
