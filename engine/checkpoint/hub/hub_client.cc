#include "engine/checkpoint/hub/hub_client.h"

#include <curl/curl.h>

#include <array>
#include <cctype>
#include <charconv>
#include <exception>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "engine/checkpoint/hub/hub_names.h"

namespace nibble {
namespace {

constexpr long kImpatientSeconds = 2;
constexpr size_t kMaxListingBytes = 32 << 20;

std::string_view TrimAnyOf(std::string_view text, std::string_view unwanted) {
  const size_t begin = text.find_first_not_of(unwanted);
  if (begin == std::string_view::npos) return {};
  return text.substr(begin, text.find_last_not_of(unwanted) + 1 - begin);
}

// Leaves `number` alone and returns false unless `text` starts with digits.
template <typename Number>
bool ParseLeadingNumber(std::string_view text, Number& number) {
  return std::from_chars(text.data(), text.data() + text.size(), number).ec == std::errc();
}

std::string EscapeUrlSegment(const std::string& text) {
  const std::unique_ptr<char, void (*)(void*)> escaped(
      curl_easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl_free);
  return escaped.get();
}

// Empty if the text is malformed.
RemoteListing ParseListing(const std::string& text) {
  try {
    const nlohmann::json model = nlohmann::json::parse(text);
    RemoteListing listing{.commit = model.at("sha").get<std::string>()};
    for (const nlohmann::json& file : model.at("siblings")) {
      const auto& name = file.at("rfilename").get_ref<const std::string&>();
      if (IsConfinedPath(name)) listing.names.push_back(name);
    }
    return listing;
  } catch (const nlohmann::json::exception&) {
    return {};
  }
}

}  // namespace

// One request and its redirects, as libcurl's callbacks see them.
struct HubClient::Exchange {
  std::string Header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? std::string() : found->second;
  }

  // The hub describes a large file in the redirect to the store that holds it.
  bool IsDescribedByRedirect() const {
    return receiver == nullptr && status / 100 == 3 && headers.contains("x-repo-commit") &&
           headers.contains("x-linked-etag") && headers.contains("x-linked-size");
  }

  void AddHeaderLine(std::string_view line) {
    if (line.starts_with("HTTP/")) {
      ParseLeadingNumber(line.substr(line.find(' ') + 1), status);
      // The hub's own headers outlast a redirect; the others are about that response alone.
      std::erase_if(headers, [](const auto& header) { return !header.first.starts_with("x-"); });
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      std::string name(line.substr(0, colon));
      for (char& c : name) c = static_cast<char>(std::tolower(static_cast<uint8_t>(c)));
      headers.emplace(name, TrimAnyOf(line.substr(colon + 1), " \t\r\n"));
    }
  }

  void AddBody(std::string_view bytes) {
    if (status == 200 && !has_body) offset = 0;
    has_body = true;
    if (status != 200 && status != 206) return;
    receiver->write(offset, bytes);
    offset += bytes.size();
  }

  // An exception cannot pass through libcurl, so it is kept until the transfer has stopped.
  template <typename Work>
  bool Succeeds(const Work& work) noexcept {
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    return !failure;
  }

  static size_t OnHeader(char* data, size_t, size_t size, Exchange* self) {
    if (std::string_view(data, size) == "\r\n" && self->IsDescribedByRedirect()) return 0;
    return self->Succeeds([&] { self->AddHeaderLine({data, size}); }) ? size : 0;
  }

  static size_t OnBody(char* data, size_t, size_t size, Exchange* self) {
    return self->Succeeds([&] { self->AddBody({data, size}); }) ? size : 0;
  }

  static int OnTick(Exchange* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return self->Succeeds(self->receiver->tick) ? 0 : 1;
  }

  std::string subject;                 // "FILE of REPOSITORY at REVISION", for messages.
  const Receiver* receiver = nullptr;  // Null when only the headers are wanted.
  uint64_t offset = 0;
  int status = 0;
  bool has_body = false;
  std::map<std::string, std::string> headers;
  std::array<char, CURL_ERROR_SIZE> curl_message{};
  std::exception_ptr failure;
};

HubClient::HubClient(const HubOptions& options, std::string repository, bool impatient)
    : options_(options),
      repository_(std::move(repository)),
      impatient_(impatient),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  if (!curl_) throw Error(ErrorKind::kInternal, "libcurl failed to start");
}

void HubClient::Prepare(const std::string& revision, const std::string& name, Exchange& exchange) {
  exchange.subject = name + " of " + repository_ + " at revision " + revision;
  std::string url =
      options_.endpoint + "/" + repository_ + "/resolve/" + EscapeUrlSegment(revision);
  for (const auto& part : std::filesystem::path(name)) url += "/" + EscapeUrlSegment(part);
  PrepareUrl(url, exchange);
}

void HubClient::LimitTime() {
  curl_easy_setopt(curl_.get(), CURLOPT_TIMEOUT,
                   impatient_ ? kImpatientSeconds : long{options_.metadata_timeout.count()});
}

void HubClient::PrepareUrl(const std::string& url, Exchange& exchange) {
  CURL* curl = curl_.get();
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "nibble");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  // Otherwise a timeout would still wait for a name look-up that hangs.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
  curl_easy_setopt(curl, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, exchange.curl_message.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Exchange::OnHeader);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &exchange);
  if (!options_.token.empty()) {
    // libcurl withholds credentials once a redirect changes the scheme, host or port.
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, options_.token.c_str());
  }
  if (!options_.ca_bundle.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAINFO, options_.ca_bundle.c_str());
  }
  if (!options_.ca_folder.empty()) {
    curl_easy_setopt(curl, CURLOPT_CAPATH, options_.ca_folder.c_str());
  }
}

void HubClient::Perform(Exchange& exchange) {
  const CURLcode result = curl_easy_perform(curl_.get());
  curl_easy_reset(curl_.get());  // It points into `exchange`, which it outlives.
  if (exchange.failure) std::rethrow_exception(exchange.failure);
  if (result == CURLE_OK || exchange.IsDescribedByRedirect()) return;
  const std::string cause =
      exchange.curl_message[0] != '\0' ? exchange.curl_message.data() : curl_easy_strerror(result);
  const bool untrusted = result == CURLE_PEER_FAILED_VERIFICATION;
  throw HubFault(ErrorKind::kUnavailable,
                 "cannot fetch " + exchange.subject + " from " + options_.endpoint + ": " + cause +
                     (untrusted ? "; SSL_CERT_FILE names the certificates to trust"
                                : "; check the network, or set HTTPS_PROXY or HF_ENDPOINT"),
                 /*transient=*/!untrusted);
}

void HubClient::ThrowRefusal(const Exchange& exchange) const {
  const std::string code = exchange.Header("x-error-code");
  const std::string token_advice = options_.token.empty()
                                       ? "set HF_TOKEN to an access token"
                                       : "check that your token is valid and grants access to it";
  if (code == "GatedRepo") {
    throw HubFault(ErrorKind::kUnauthenticated, repository_ + " is gated: accept its terms at " +
                                                    options_.endpoint + "/" + repository_ +
                                                    " and " + token_advice);
  }
  if (code == "RevisionNotFound") {
    throw HubFault(ErrorKind::kNotFound, "cannot fetch " + exchange.subject + ": no such revision");
  }
  // To a caller without a token, the hub answers for an unknown name as for a private one.
  if (code == "RepoNotFound" || exchange.status == 401 || exchange.status == 403) {
    throw HubFault(ErrorKind::kNotFound,
                   repository_ + " is not a folder here, and " + options_.endpoint +
                       " does not offer a model of that name (HTTP " +
                       std::to_string(exchange.status) +
                       "): check the spelling; if it is private or gated, " + token_advice);
  }
  throw HubFault(ErrorKind::kUnavailable,
                 "cannot fetch " + exchange.subject + ": " + options_.endpoint + " answered HTTP " +
                     std::to_string(exchange.status),
                 /*transient=*/exchange.status == 429 || exchange.status >= 500);
}

RemoteFile HubClient::DescribeOnce(const std::string& revision, const std::string& name) {
  Exchange exchange;
  Prepare(revision, name, exchange);
  curl_easy_setopt(curl_.get(), CURLOPT_NOBODY, 1L);
  LimitTime();
  Perform(exchange);

  RemoteFile file{.name = name, .commit = exchange.Header("x-repo-commit")};
  const std::string code = exchange.Header("x-error-code");
  if (exchange.status == 404 && (code.empty() || code == "EntryNotFound")) return file;
  if (exchange.status != 200 && !exchange.IsDescribedByRedirect()) ThrowRefusal(exchange);

  const auto linked_or = [&](const std::string& linked, const std::string& plain) {
    return exchange.Header(exchange.headers.contains(linked) ? linked : plain);
  };
  const std::string etag = linked_or("x-linked-etag", "etag");
  file.exists = true;
  file.etag = TrimAnyOf(std::string_view(etag).substr(etag.starts_with("W/") ? 2 : 0), "\"");
  if (!IsCommitHash(file.commit) || !IsPlainName(file.etag) ||
      !ParseLeadingNumber(linked_or("x-linked-size", "content-length"), file.size)) {
    throw HubFault(ErrorKind::kUnavailable,
                   options_.endpoint +
                       " does not answer like a Hugging Face hub: it gave no valid " +
                       "commit, ETag or size for " + exchange.subject);
  }
  return file;
}

RemoteListing HubClient::ListOnce(const std::string& revision) {
  std::string body;
  const auto append = [&](uint64_t /*offset*/, std::string_view bytes) {
    if (body.append(bytes).size() <= kMaxListingBytes) return;
    throw HubFault(ErrorKind::kUnavailable, "the list of files of " + repository_ + " is too long");
  };
  const Receiver receiver{append, {}};
  Exchange exchange{.subject = "the list of files of " + repository_ + " at revision " + revision,
                    .receiver = &receiver};
  PrepareUrl(
      options_.endpoint + "/api/models/" + repository_ + "/revision/" + EscapeUrlSegment(revision),
      exchange);
  curl_easy_setopt(curl_.get(), CURLOPT_WRITEFUNCTION, &Exchange::OnBody);
  curl_easy_setopt(curl_.get(), CURLOPT_WRITEDATA, &exchange);
  LimitTime();
  Perform(exchange);
  if (exchange.status != 200) ThrowRefusal(exchange);
  RemoteListing listing = ParseListing(body);
  if (IsCommitHash(listing.commit)) return listing;
  throw HubFault(ErrorKind::kUnavailable,
                 options_.endpoint + " does not answer like a Hugging Face hub when asked for " +
                     exchange.subject);
}

template <typename Ask>
auto HubClient::Persist(const Ask& ask) {
  for (Retries retries;;) {
    try {
      return ask();
    } catch (const HubFault& fault) {
      if (impatient_) throw;
      retries.WaitOrThrow(fault);
    }
  }
}

RemoteListing HubClient::List(const std::string& revision) {
  return Persist([&] { return ListOnce(revision); });
}

RemoteFile HubClient::Describe(const std::string& revision, const std::string& name) {
  return Persist([&] { return DescribeOnce(revision, name); });
}

void HubClient::Download(const RemoteFile& file, uint64_t offset, const Receiver& receiver) {
  Exchange exchange{.receiver = &receiver, .offset = offset};
  Prepare(file.commit, file.name, exchange);
  CURL* curl = curl_.get();
  const long stall_seconds = options_.stall_timeout.count();
  if (offset > 0) curl_easy_setopt(curl, CURLOPT_RANGE, (std::to_string(offset) + "-").c_str());
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, stall_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, stall_seconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Exchange::OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &Exchange::OnTick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &exchange);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  Perform(exchange);
  if (exchange.status != 200 && exchange.status != 206) ThrowRefusal(exchange);
}

}  // namespace nibble
