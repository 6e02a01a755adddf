#include "server/http/wire/listener.h"

#include <algorithm>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <csignal>
#include <list>
#include <thread>
#include <vector>

#include "engine/base/error.h"
#include "server/http/wire/connection.h"

namespace nibble::http {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;

size_t ChooseNumLoops(const HttpOptions& options) {
  if (options.num_threads > 0) return options.num_threads;
  return std::clamp(std::thread::hardware_concurrency() / 4, 1U, 4U);
}

}  // namespace

// One thread and its connections, which therefore need no locks.
class EventLoop {
 public:
  // NOLINTNEXTLINE(bugprone-exception-escape): posting throws only Boost's wrapped bad_alloc.
  ~EventLoop() { Stop(); }

  asio::io_context& context() { return context_; }

  // From any thread. The socket must belong to this loop's context.
  void Adopt(Tcp::socket socket, const Site& site) {
    asio::co_spawn(context_, Serve(std::move(socket), site), asio::detached);
  }

  void Stop() {
    if (!thread_.joinable()) return;
    asio::post(context_, [this] {
      stopping_ = true;
      for (Connection& connection : connections_) connection.Close();
    });
    work_.reset();
    thread_.join();
  }

 private:
  // OpenSSL writes with no flag against the signal, so this thread blocks it.
  void Run() {
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    context_.run();
  }

  asio::awaitable<void> Serve(Tcp::socket socket, const Site& site) {
    if (stopping_) co_return;
    const auto connection = connections_.emplace(connections_.end(), std::move(socket), site);
    try {
      co_await connection->Run();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
      // The client left or ran out of time, which concerns nobody else.
    }
    connections_.erase(connection);
  }

  asio::io_context context_{1};
  // Has the context open its descriptors now. At its first connection there may be none left.
  asio::steady_timer opener_{context_};
  asio::executor_work_guard<asio::io_context::executor_type> work_{context_.get_executor()};
  std::list<Connection> connections_;
  bool stopping_ = false;
  std::thread thread_{[this] { Run(); }};
};

class Listener::Loops {
 public:
  explicit Loops(const HttpOptions& options)
      : site_{options}, loops_(ChooseNumLoops(options)), acceptor_(loops_.front().context()) {
    try {
      Tcp::resolver resolver(acceptor_.get_executor());
      const Tcp::endpoint wanted =
          resolver.resolve(options.host, std::to_string(options.port)).begin()->endpoint();
      acceptor_ = Tcp::acceptor(acceptor_.get_executor(), wanted);
      endpoint_ = acceptor_.local_endpoint();
    } catch (const boost::system::system_error& error) {
      throw Error(ErrorKind::kUnavailable, "cannot listen for HTTP on " + options.host + " port " +
                                               std::to_string(options.port) + ": " +
                                               error.code().message() +
                                               "; choose another --host or --port");
    }
  }

  // The accepting loop is the first to stop, so it never hands a socket to one that has stopped.
  // NOLINTNEXTLINE(bugprone-exception-escape): posting throws only Boost's wrapped bad_alloc.
  ~Loops() {
    asio::post(acceptor_.get_executor(), [this] { acceptor_.close(); });
    for (EventLoop& loop : loops_) loop.Stop();
  }

  void Serve(const Handler& handler) {
    site_.handler = &handler;
    asio::co_spawn(loops_.front().context(), Accept(), asio::detached);
  }

  const Tcp::endpoint& endpoint() const { return endpoint_; }

 private:
  asio::awaitable<void> Accept() {
    for (size_t turn = 0; acceptor_.is_open(); ++turn) {
      EventLoop& loop = loops_[turn % loops_.size()];
      Tcp::socket socket(loop.context());
      boost::system::error_code error;
      co_await acceptor_.async_accept(socket, asio::redirect_error(asio::use_awaitable, error));
      if (!error) {
        loop.Adopt(std::move(socket), site_);
      } else if (acceptor_.is_open()) {
        // Most likely out of descriptors, which only the end of another connection can mend.
        asio::steady_timer pause(acceptor_.get_executor(), std::chrono::milliseconds(50));
        co_await pause.async_wait(asio::use_awaitable);
      }
    }
  }

  Site site_;
  std::vector<EventLoop> loops_;
  Tcp::acceptor acceptor_;
  Tcp::endpoint endpoint_;
};

Listener::Listener(const HttpOptions& options) : loops_(std::make_unique<Loops>(options)) {}
Listener::~Listener() = default;

void Listener::Serve(const Handler& handler) { loops_->Serve(handler); }
int Listener::port() const { return loops_->endpoint().port(); }
bool Listener::is_loopback() const { return loops_->endpoint().address().is_loopback(); }

}  // namespace nibble::http
