// What only a scripted model and short limits can show of HTTP: waits, departures and faults, seen
// through a bare socket. The API itself is tested in tests/e2e, with the official client.
#include <arpa/inet.h>
#include <gmock/gmock.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>

#include "server/http/http_server.h"
#include "tests/service/rig.h"

namespace nibble::test {
namespace {

using std::chrono::milliseconds;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::StartsWith;

class BareClient {
 public:
  explicit BareClient(const HttpServer& server, const std::string& first_bytes = "")
      : socket_(socket(AF_INET, SOCK_STREAM, 0)) {
    const timeval patience{.tv_sec = 60};
    setsockopt(socket_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    const sockaddr_in address{AF_INET, htons(server.port()), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)), 0);
    Send(first_bytes);
  }
  BareClient(const BareClient&) = delete;
  ~BareClient() { close(socket_); }

  void Send(const std::string& bytes) const {
    EXPECT_EQ(send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL), bytes.size());
  }

  // Up to and including `end`, or without one, up to the server's close.
  std::string Read(const std::string& end = "") const {
    std::string text;
    while (end.empty() || !text.ends_with(end)) {
      char byte = 0;
      const ssize_t count = recv(socket_, &byte, 1, 0);
      if (count <= 0) {
        EXPECT_TRUE(count == 0 && end.empty()) << "the response ended early: " << text;
        break;
      }
      text += byte;
    }
    return text;
  }

 private:
  const int socket_;
};

std::string Completion(const std::string& options, const std::string& version = "1.1") {
  const std::string body = R"({"prompt":[62],"temperature":0)" + options + "}";
  return "POST /v1/completions HTTP/" + version +
         "\r\nContent-Length: " + std::to_string(body.size()) + "\r\n\r\n" + body;
}

TEST(Http, KeepsASilentStreamAliveAndAnswersProbesMeanwhile) {
  Rig rig({.script = ">a"});
  const HttpServer server(rig.service,
                          {.port = 0, .num_threads = 1, .keep_alive_interval = milliseconds(5)});
  rig.gate.Allow(0);
  const BareClient client(server, Completion(R"(,"stream":true)"));
  EXPECT_THAT(client.Read("\r\n\r\n"), HasSubstr("text/event-stream"));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(client.Read("\n\n\r\n"), "e\r\n: keep-alive\n\n\r\n");
  for (const std::string path : {"/health", "/ready", "/metrics"}) {
    EXPECT_EQ(BareClient(server, "GET " + path + " HTTP/1.1\r\n\r\n").Read("\n"),
              "HTTP/1.1 200 OK\r\n");
  }
  rig.gate.Open();
  EXPECT_THAT(client.Read("data: [DONE]\n\n\r\n0\r\n\r\n"), HasSubstr(R"("text":"a")"));
}

TEST(Http, TheBlockApisKeepAliveAndFailInTheirOwnForms) {
  struct Case {
    std::string path, keep_alive, failure;
  };
  const Case cases[] = {
      {"/v1/responses", R"("type":"response.in_progress","sequence_number":3,)",
       "event: response.failed\n"},
      {"/v1/messages", "event: ping\ndata: {\"type\":\"ping\"}\n\n",
       "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"api_error\""},
  };
  const std::string body = R"({"input":"a","messages":[{"role":"user","content":"a"}],)"
                           R"("max_tokens":9,"temperature":0,"stream":true})";
  for (const Case& api : cases) {
    Rig rig({.script = std::string(64, kPoisonByte)});
    const HttpServer server(rig.service, {.port = 0, .keep_alive_interval = milliseconds(5)});
    rig.gate.Allow(0);
    const BareClient client(server, "POST " + api.path +
                                        " HTTP/1.1\r\nConnection: close\r\nContent-Length: " +
                                        std::to_string(body.size()) + "\r\n\r\n" + body);
    client.Read(api.keep_alive);
    rig.gate.Open();
    EXPECT_THAT(client.Read(), HasSubstr(api.failure));
  }
}

TEST(Http, AClientThatLeavesCancelsItsRequestBeforeAnyToken) {
  Rig rig({.max_sequences = 1});
  const HttpServer server(rig.service, {.port = 0, .num_threads = 2});
  rig.gate.Allow(0);
  {
    const BareClient plain(server, Completion(R"(,"ignore_eos":true)"));
    rig.gate.WaitUntilBlocked();
    const BareClient queued(server, Completion(R"(,"ignore_eos":true,"stream":true)"));
    queued.Read("\r\n\r\n");
  }
  Eventually([&] { return rig.Metric("request_success_total", "\"abort\"") == 2; });
  rig.gate.Open();
  rig.WaitUntilIdle();
  EXPECT_LE(rig.engine.stats().counters.generated_tokens, 1);
}

TEST(Http, AClientThatStopsReadingIsDropped) {
  Rig rig({.max_context = 1 << 15, .max_sequences = 1});
  const HttpServer server(rig.service, {.port = 0, .write_timeout = milliseconds(20)});
  const BareClient client(server, Completion(R"(,"ignore_eos":true,"stream":true,"logprobs":20)"));
  Eventually([&] { return rig.Metric("request_success_total", "\"abort\"") == 1; });
  rig.WaitUntilIdle();
}

TEST(Http, AClientThatSendsSlowlyIsDropped) {
  Rig rig({});
  const HttpServer slow_head(rig.service, {.port = 0, .header_timeout = milliseconds(20)});
  EXPECT_EQ(BareClient(slow_head, "GET /health HT").Read(), "");
  const HttpServer slow_body(rig.service, {.port = 0, .body_timeout = milliseconds(20)});
  EXPECT_EQ(BareClient(slow_body, "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{").Read(),
            "");
}

TEST(Http, RefusesWhatBreaksALimitOrTheProtocol) {
  Rig rig({});
  const HttpServer server(rig.service, {.port = 0, .max_header_bytes = 200, .max_body_bytes = 50});
  const std::string post = "POST /tokenize HTTP/1.1\r\n";
  const std::pair<std::string, std::string> cases[] = {
      {post + "X: " + std::string(300, 'a') + "\r\n\r\n", "431"},
      {post + "Expect: 100-continue\r\nContent-Length: 51\r\n\r\n", "413"},
      {post + "Transfer-Encoding: chunked\r\n\r\n33\r\n" + std::string(51, ' ') + "\r\n", "413"},
      {post + "Transfer-Encoding: chunked\r\n\r\n1;" + std::string(300, 'a'), "431"},
      {post + "Transfer-Encoding: chunked\r\n\r\n0\r\nX: " + std::string(300, 'a'), "431"},
      {post + "Content-Length: 1\r\nContent-Length: 2\r\n\r\n", "400"},
      {"\x16\x03\x01 hello\r\n\r\n", "400"},
  };
  for (const auto& [request, status] : cases) {
    const std::string response = BareClient(server, request).Read();
    EXPECT_THAT(response, StartsWith("HTTP/1.1 " + status));
    EXPECT_THAT(response, HasSubstr(R"({"error":{"message":)"));
  }
}

TEST(Http, PastTheLimitOnConnectionsOnlyProbesAreAnswered) {
  Rig rig({});
  const HttpServer server(rig.service, {.port = 0, .max_connections = 1});
  const std::string models = "GET /v1/models HTTP/1.1\r\n\r\n";
  {
    const BareClient first(server, models);
    EXPECT_THAT(first.Read("]}"), StartsWith("HTTP/1.1 200"));
    const std::string refusal = BareClient(server, models).Read();
    EXPECT_THAT(refusal, StartsWith("HTTP/1.1 429"));
    EXPECT_THAT(refusal, HasSubstr("Retry-After: 1\r\n"));
    EXPECT_THAT(BareClient(server, "GET /health HTTP/1.1\r\n\r\n").Read(),
                StartsWith("HTTP/1.1 200"));
  }
  Eventually([&] { return BareClient(server, models).Read("\n") == "HTTP/1.1 200 OK\r\n"; });
}

TEST(Http, LargeBodiesShareABudgetThatSmallOnesIgnore) {
  Rig rig({});
  const HttpServer server(rig.service, {.port = 0, .max_held_body_bytes = 150'000});
  const auto padded = [](size_t size) {
    const std::string body = R"({"tokens":[65]})" + std::string(size, ' ');
    return "POST /detokenize HTTP/1.1\r\nContent-Length: " + std::to_string(body.size()) +
           "\r\n\r\n" + body;
  };
  const auto status = [&](size_t size) { return BareClient(server, padded(size)).Read("\n"); };
  const std::string fine = "HTTP/1.1 200 OK\r\n";
  for (int i = 0; i < 3; ++i) EXPECT_EQ(status(140'000), fine);
  std::optional<BareClient> unfinished;
  Eventually([&] {  // Either of the two may be first.
    unfinished.emplace(server, padded(140'000).substr(0, 139'000));
    return status(140'000) == "HTTP/1.1 429 Too Many Requests\r\n";
  });
  EXPECT_EQ(status(50'000), fine);
  unfinished.reset();
  Eventually([&] { return status(140'000) == fine; });
}

TEST(Http, AsksForABodyThatWaits) {
  Rig rig({});
  const HttpServer server(rig.service, {.port = 0});
  const BareClient client(
      server, "POST /detokenize HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 15\r\n\r\n");
  EXPECT_EQ(client.Read("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  client.Send(R"({"tokens":[65]})");
  EXPECT_THAT(client.Read("}"), EndsWith(R"({"prompt":"A"})"));
}

TEST(Http, AnswersInOrderWhatArrivesDuringAResponse) {
  Rig rig({.script = ">ab"});
  const HttpServer server(rig.service, {.port = 0});
  rig.gate.Allow(0);
  const BareClient client(server, Completion(R"(,"stream":true)"));
  client.Read("\r\n\r\n");
  client.Send(Completion("") + "HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n");
  rig.gate.Open();
  client.Read("[DONE]\n\n\r\n0\r\n\r\n");
  EXPECT_THAT(client.Read("}}}"), HasSubstr(R"("text":"ab")"));
  EXPECT_THAT(client.Read(), EndsWith("Content-Length: 15\r\nConnection: close\r\n\r\n"));
}

TEST(Http, StreamsWithoutChunksToAnOldProxy) {
  Rig rig({.script = ">ab"});
  const HttpServer server(rig.service, {.port = 0});
  const std::string response = BareClient(server, Completion(R"(,"stream":true)", "1.0")).Read();
  EXPECT_THAT(response, Not(HasSubstr("chunked")));
  EXPECT_THAT(response, EndsWith("data: [DONE]\n\n"));
}

TEST(Http, AFaultIsAStatusOrInAStreamAnEvent) {
  Rig rig({.script = std::string(">") + kPoisonByte});
  const HttpServer server(rig.service, {.port = 0});
  EXPECT_THAT(BareClient(server, Completion("")).Read("}}"), StartsWith("HTTP/1.1 500"));
  const BareClient client(server, Completion(R"(,"stream":true)"));
  EXPECT_THAT(client.Read(R"(data: {"error":{"message":)"), HasSubstr(R"("text":"\u0007")"));
  client.Read("data: [DONE]");
}

TEST(Http, AFullQueueIsA429) {
  Rig rig({.max_sequences = 1, .max_queued_requests = 0});
  const HttpServer server(rig.service, {.port = 0});
  rig.gate.Allow(0);
  const BareClient first(server, Completion(""));
  rig.gate.WaitUntilBlocked();
  const std::string refusal = BareClient(server, Completion(R"(,"stream":true)")).Read("}}");
  EXPECT_THAT(refusal, StartsWith("HTTP/1.1 429"));
  EXPECT_THAT(refusal, HasSubstr("Retry-After: 1\r\n"));
}

TEST(Http, AModelThatMustBeReadWaitsApartFromOtherRequests) {
  StepGate disk;
  std::atomic<int> num_read = 0;
  RigOptions options{.script = ">a"};
  options.service.num_workers = 1;
  Rig rig(options);
  const HttpServer server(rig.service, {.port = 0});
  rig.service.adapters().AddStored("tuned", "missing-folder", 0);
  const auto ask = [&](const std::string& model) {
    return BareClient(server, Completion(R"(,"model":")" + model + '"')).Read("}}");
  };
  disk.Allow(0);
  rig.service.PostReading([&disk] { disk.Pass(); });
  disk.WaitUntilBlocked();
  int num_waiting = 0;
  ErrorOf([&] {
    for (;; ++num_waiting) rig.service.PostReading([&num_read] { ++num_read; });
  });
  EXPECT_THAT(ask("tuned"), StartsWith("HTTP/1.1 429"));
  EXPECT_THAT(ask("toy"), StartsWith("HTTP/1.1 200"));
  disk.Open();
  Eventually([&] { return num_read == num_waiting; });
  EXPECT_THAT(ask("tuned"), HasSubstr("missing-folder"));
  EXPECT_EQ(rig.Metric("request_refused_total", "\"overloaded\""), 1);
  EXPECT_EQ(rig.Metric("request_refused_total", "\"internal\""), 1);
}

TEST(Http, StopsWithConnectionsOpenAndRefusesATakenPort) {
  Rig rig({});
  std::optional<HttpServer> server(std::in_place, rig.service, HttpOptions{.port = 0});
  const Error taken =
      ErrorOf([&] { const HttpServer second(rig.service, {.port = server->port()}); });
  EXPECT_THAT(taken.what(), HasSubstr(std::to_string(server->port())));
  rig.gate.Allow(0);
  const BareClient idle(*server);
  const BareClient waiting(*server, Completion(R"(,"stream":true)"));
  waiting.Read("\r\n\r\n");
  server.reset();
  EXPECT_EQ(idle.Read() + waiting.Read(), "");
  EXPECT_EQ(rig.service.Drain({}), 0);
}

}  // namespace
}  // namespace nibble::test
