// libcurl's socket interface over epoll: a wake costs as much as the streams that have data, not
// as the streams that are open.
#include <curl/curl.h>
#include <spdlog/fmt/fmt.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "engine/base/error.h"
#include "server/bench/client.h"
#include "server/bench/event_stream.h"
#include "server/bench/openai.h"

namespace nibble::bench {
namespace {

constexpr long kHttpOk = 200;
constexpr size_t kMaxPlainBodyBytes = size_t{4} << 20;

// One request. With a trace, a successful reply is a stream; any other reply is kept as text.
class Transfer {
 public:
  Transfer(const std::string& url, curl_slist* headers, const std::string& ca_file, Trace* trace)
      : trace_(trace) {
    if (!ca_file.empty()) {
      curl_easy_setopt(handle(), CURLOPT_CAINFO, ca_file.c_str());
      curl_easy_setopt(handle(), CURLOPT_CAPATH, nullptr);
    }
    curl_easy_setopt(handle(), CURLOPT_URL, url.c_str());
    curl_easy_setopt(handle(), CURLOPT_PROTOCOLS_STR, "http,https");
    curl_easy_setopt(handle(), CURLOPT_DISALLOW_USERNAME_IN_URL, 1L);  // Reports show the URL.
    curl_easy_setopt(handle(), CURLOPT_PROXY, "");  // A proxy would be timed with the server.
    curl_easy_setopt(handle(), CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    curl_easy_setopt(handle(), CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(handle(), CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle(), CURLOPT_CONNECTTIMEOUT, long{kConnectSeconds});
    curl_easy_setopt(handle(), CURLOPT_WRITEFUNCTION, &Transfer::OnData);
    curl_easy_setopt(handle(), CURLOPT_WRITEDATA, this);
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  CURL* handle() const { return handle_.get(); }
  Trace& trace() const { return *trace_; }
  const std::string& body() const { return body_; }

  // Kept here, as libcurl will not copy a string of more than 8 MB.
  void SetRequestBody(std::string body) {
    request_body_ = std::move(body);
    curl_easy_setopt(handle(), CURLOPT_POSTFIELDS, request_body_.c_str());
  }

  // Once it has ended with `result`: what went wrong, or nothing.
  std::string Failure(CURLcode result) const {
    if (!failure_.empty()) return failure_;
    if (result != CURLE_OK) return curl_easy_strerror(result);
    if (Status() != kHttpOk) return fmt::format("HTTP {}: {}", Status(), OpenAiErrorMessage(body_));
    if (trace_ && !whole_) {
      return "the reply is not a stream that ends in [DONE] or a finish_reason";
    }
    return "";
  }

 private:
  long Status() const {
    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  static size_t OnData(char* bytes, size_t /*one*/, size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      transfer.Receive({bytes, size});
      return size;
    } catch (const std::exception& error) {  // It must not unwind through libcurl.
      transfer.failure_ = error.what();
      return 0;
    }
  }

  void Receive(std::string_view bytes) {
    const double time = Now();
    if (!trace_ || Status() != kHttpOk) {
      body_.append(bytes.substr(0, kMaxPlainBodyBytes - body_.size()));
      return;
    }
    for (const std::string& data : events_.Feed(bytes)) {
      if (RecordOpenAiEvent(data, time, *trace_)) whole_ = true;
    }
  }

  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{curl_easy_init(), curl_easy_cleanup};
  Trace* const trace_;
  std::string request_body_;
  EventStream events_;
  bool whole_ = false;
  std::string body_;
  std::string failure_;
};

class HttpClient final : public Client {
 public:
  HttpClient(const std::string& url, const ClientAccess& access)
      : root_(ApiRoot(url)), ca_file_(access.ca_file) {
    if (epoll_ < 0 || !multi_) throw Error(ErrorKind::kInternal, "cannot set up the HTTP client");
    headers_ = curl_slist_append(headers_, "Content-Type: application/json");
    headers_ = curl_slist_append(headers_, "Expect:");  // Or a long prompt costs a round trip more.
    if (!access.api_key.empty()) {
      headers_ = curl_slist_append(headers_, ("Authorization: Bearer " + access.api_key).c_str());
    }
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, &HttpClient::OnSocket);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
  }
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;

  ~HttpClient() override {
    CancelAll();
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
    close(epoll_);
  }

  std::string FindModel() override {
    const std::string url = root_ + "/models";
    Transfer transfer(url, headers_, ca_file_, nullptr);
    curl_easy_setopt(transfer.handle(), CURLOPT_TIMEOUT, long{kConnectSeconds});
    const std::string failure = transfer.Failure(curl_easy_perform(transfer.handle()));
    std::string model = FirstOpenAiModel(transfer.body());
    if (failure.empty() && !model.empty()) return model;
    throw Error(ErrorKind::kUnavailable,
                fmt::format("cannot find the model at {}: {}", url,
                            failure.empty() ? "none is listed; give --model" : failure));
  }

  void Send(const Prompt& prompt, const RequestOptions& options, Trace& trace) override {
    const bool chat = std::holds_alternative<Messages>(prompt.input);
    auto transfer = std::make_unique<Transfer>(
        root_ + (chat ? "/chat/completions" : "/completions"), headers_, ca_file_, &trace);
    CURL* const handle = transfer->handle();
    transfer->SetRequestBody(OpenAiRequestBody(prompt, options));
    transfers_.emplace(handle, std::move(transfer));
    trace.sent = Now();
    curl_multi_add_handle(multi_, handle);
    Act(CURL_SOCKET_TIMEOUT);  // It leaves now, not once the rest of a burst has been prepared.
  }

  void Poll(double deadline) override {
    long timer_ms = -1;  // Until libcurl has work of its own; negative if it has none.
    curl_multi_timeout(multi_, &timer_ms);
    auto wait_ms = static_cast<long>(std::ceil(1e3 * std::max(0.0, deadline - Now())));
    if (timer_ms >= 0) wait_ms = std::min(wait_ms, timer_ms);
    const int num_ready = epoll_wait(epoll_, ready_.data(), static_cast<int>(ready_.size()),
                                     static_cast<int>(wait_ms));
    for (int i = 0; i < num_ready; ++i) Act(ready_[i].data.fd, CurlEvents(ready_[i].events));
    if (timer_ms == 0) Act(CURL_SOCKET_TIMEOUT);
  }

  int NumOpen() const override { return static_cast<int>(transfers_.size()); }

  void CancelAll() override {
    for (const auto& [handle, transfer] : transfers_) curl_multi_remove_handle(multi_, handle);
    transfers_.clear();
  }

 private:
  static int CurlEvents(uint32_t events) {
    return ((events & (EPOLLIN | EPOLLHUP | EPOLLERR)) ? CURL_CSELECT_IN : 0) |
           ((events & EPOLLOUT) ? CURL_CSELECT_OUT : 0);
  }

  static int OnSocket(CURL* /*handle*/, curl_socket_t socket, int wanted, void* self, void*) {
    const int epoll = static_cast<HttpClient*>(self)->epoll_;
    epoll_event event{.events = 0, .data = {.fd = socket}};
    if (wanted & CURL_POLL_IN) event.events |= EPOLLIN;
    if (wanted & CURL_POLL_OUT) event.events |= EPOLLOUT;
    if (wanted == CURL_POLL_REMOVE) {
      epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
    } else if (epoll_ctl(epoll, EPOLL_CTL_MOD, socket, &event) != 0) {
      epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
    }
    return 0;
  }

  // Lets libcurl work on a socket, and ends the transfers that this completes.
  void Act(curl_socket_t socket, int events = 0) {
    int unused = 0;
    curl_multi_socket_action(multi_, socket, events, &unused);
    while (const CURLMsg* done = curl_multi_info_read(multi_, &unused)) {
      const auto entry = transfers_.extract(done->easy_handle);
      const Transfer& transfer = *entry.mapped();
      transfer.trace().End(Now(), transfer.Failure(done->data.result));
      curl_multi_remove_handle(multi_, transfer.handle());
    }
  }

  const std::string root_;
  const std::string ca_file_;
  const int epoll_ = epoll_create1(EPOLL_CLOEXEC);
  CURLM* const multi_ = curl_multi_init();
  curl_slist* headers_ = nullptr;
  std::array<epoll_event, 256> ready_{};
  std::unordered_map<CURL*, std::unique_ptr<Transfer>> transfers_;
};

}  // namespace

std::unique_ptr<Client> MakeHttpClient(const std::string& url, const ClientAccess& access) {
  curl_global_init(CURL_GLOBAL_DEFAULT);
  return std::make_unique<HttpClient>(url, access);
}

}  // namespace nibble::bench
