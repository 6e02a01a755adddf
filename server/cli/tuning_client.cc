#include "server/cli/tuning_client.h"

#include <curl/curl.h>
#include <spdlog/fmt/fmt.h>

#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/base/error.h"
#include "server/bench/openai.h"

namespace nibble {
namespace {

constexpr long kTuningStallSeconds = 120;  // A large upload is flushed to disk before its answer.
constexpr size_t kMaxTuningReplyBytes = size_t{64} << 20;

size_t AppendTuningReply(char* bytes, size_t /*one*/, size_t size, void* text) {
  auto& reply = *static_cast<std::string*>(text);
  if (reply.size() + size > kMaxTuningReplyBytes) return 0;
  reply.append(bytes, size);
  return size;
}

[[noreturn]] void ThrowTuningRefusal(long status, const std::string& url, const std::string& body) {
  const bool is_ours = bench::IsJsonObject(body);
  std::string message = is_ours ? bench::OpenAiErrorMessage(body)
                                : fmt::format("{} answers with HTTP status {}", url, status);
  if (status == 401 || status == 403) message += " (give it with --api-key or NIBBLE_ADMIN_KEY)";
  const bool may_pass = status == 429 || (status >= 502 && status <= 504);
  throw Error(may_pass ? ErrorKind::kUnavailable : ErrorKind::kInvalidArgument, message);
}

}  // namespace

TuningClient::TuningClient(TuningServer server)
    : server_(std::move(server)), root_(bench::ApiRoot(server_.url)) {
  curl_global_init(CURL_GLOBAL_DEFAULT);
}

nlohmann::json TuningClient::Get(const std::string& path) const {
  return Call(path, /*sends_json=*/false, [](CURL*) {});
}

nlohmann::json TuningClient::Post(const std::string& path, const nlohmann::json& body) const {
  const std::string text = body.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  return Call(path, /*sends_json=*/true,
              [&text](CURL* curl) { curl_easy_setopt(curl, CURLOPT_POSTFIELDS, text.c_str()); });
}

void TuningClient::Delete(const std::string& path) const {
  Call(path, /*sends_json=*/false,
       [](CURL* curl) { curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, "DELETE"); });
}

std::string TuningClient::Upload(const std::filesystem::path& file) const {
  std::unique_ptr<curl_mime, decltype(&curl_mime_free)> form(nullptr, curl_mime_free);
  const nlohmann::json uploaded = Call("/files", /*sends_json=*/false, [&](CURL* curl) {
    form.reset(curl_mime_init(curl));
    curl_mimepart* part = curl_mime_addpart(form.get());
    curl_mime_name(part, "purpose");
    curl_mime_data(part, "fine-tune", CURL_ZERO_TERMINATED);
    part = curl_mime_addpart(form.get());
    curl_mime_name(part, "file");
    if (curl_mime_filedata(part, file.c_str()) != CURLE_OK) {
      throw Error(ErrorKind::kInvalidArgument, "cannot read " + file.string());
    }
    curl_easy_setopt(curl, CURLOPT_MIMEPOST, form.get());
  });
  return uploaded.at("id").get<std::string>();
}

nlohmann::json TuningClient::Call(const std::string& path, bool sends_json,
                                  const std::function<void(void*)>& prepare) const {
  curl_slist* list = curl_slist_append(nullptr, "Accept: application/json");
  const std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(list,
                                                                            curl_slist_free_all);
  if (sends_json) curl_slist_append(list, "Content-Type: application/json");
  if (!server_.api_key.empty()) {
    curl_slist_append(list, ("Authorization: Bearer " + server_.api_key).c_str());
  }
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle(curl_easy_init(),
                                                                   curl_easy_cleanup);
  CURL* const curl = handle.get();
  const std::string url = root_ + path;
  std::string body;
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_DISALLOW_USERNAME_IN_URL, 1L);  // Messages show the URL.
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, list);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, 10L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, kTuningStallSeconds);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &AppendTuningReply);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &body);
  if (!server_.ca_file.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, server_.ca_file.c_str());
    curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);  // Or the system's would be trusted as well.
  }
  prepare(curl);

  const CURLcode result = curl_easy_perform(curl);
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  // A server that refuses an upload may hang up on the rest of it.
  if (status >= 300) ThrowTuningRefusal(status, url, body);
  if (result != CURLE_OK) {
    throw Error(ErrorKind::kUnavailable,
                fmt::format("cannot reach {}: {}", server_.url, curl_easy_strerror(result)));
  }
  nlohmann::json reply = nlohmann::json::parse(body, nullptr, /*allow_exceptions=*/false);
  if (reply.is_object()) return reply;
  throw Error(ErrorKind::kInvalidArgument, url + " does not answer with JSON; check --url");
}

std::string TuningJobPath(const std::string& id) {
  const std::unique_ptr<char, decltype(&curl_free)> escaped(
      curl_easy_escape(nullptr, id.c_str(), 0), curl_free);
  return std::string("/fine_tuning/jobs/") + escaped.get();
}

}  // namespace nibble
