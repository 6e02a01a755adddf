#include "server/http/wire/request_reader.h"

#include <cctype>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>

namespace nibble::http {
namespace {

using ParseFault = boost::beast::http::error;

// A body gets a second more for each this many bytes, so a large one needs only 1 Mbit/s.
constexpr size_t kLeastBodyBytesPerSecond = size_t{128} << 10;

}  // namespace

RequestReader::RequestReader(Socket& socket, boost::beast::flat_buffer& incoming, const Site& site)
    : socket_(socket), incoming_(incoming), site_(site) {
  parser_.header_limit(site.options.max_header_bytes);
  parser_.body_limit(std::numeric_limits<uint64_t>::max());  // Until the route is known.
}

boost::asio::awaitable<void> RequestReader::ReadHead(std::chrono::milliseconds timeout) {
  const Socket::Deadline deadline = std::chrono::steady_clock::now() + timeout;
  try {
    while (!parser_.is_header_done()) co_await ParseSome(deadline);
  } catch (const Socket::PlainHttpError&) {
    throw ProtocolError(400, "this port speaks TLS: use https://");
  }
}

void RequestReader::CopyHead(Request& request) const {
  const auto& message = parser_.get();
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

void RequestReader::LimitBody(size_t max_bytes) {
  max_body_bytes_ = max_bytes;
  if (parser_.content_length().value_or(0) > max_bytes) Explain(ParseFault::body_limit);
  parser_.body_limit(max_bytes);
}

// Bytes are charged as they come: a client that only announces a large body takes nobody's room.
boost::asio::awaitable<void> RequestReader::ReadBody(Request& request) {
  const auto start = std::chrono::steady_clock::now();
  const auto charge = std::make_shared<Quota::Share>(site_.body_bytes);
  std::string& body = parser_.get().body();
  parser_.eager(true);
  while (!parser_.is_done()) {
    const std::chrono::seconds earned(body.size() / kLeastBodyBytesPerSecond);
    co_await ParseSome(start + site_.options.body_timeout + earned);
    if (body.size() > kUnmeteredRequestBytes && !charge->GrowTo(body.size())) {
      throw ProtocolError(429, "too many large requests wait to be read; try again shortly");
    }
  }
  request.body = std::move(body);
  request.charge = charge;
}

bool RequestReader::waits_for_permission() const {
  return !parser_.is_done() && understands_chunks() &&
         boost::beast::iequals(parser_.get()[boost::beast::http::field::expect], "100-continue");
}

bool RequestReader::keeps_open() const {
  return parser_.is_done() && understands_chunks() && parser_.get().keep_alive();
}

boost::asio::awaitable<void> RequestReader::ParseSome(Socket::Deadline deadline) {
  boost::system::error_code error = ParseFault::need_more;
  if (incoming_.size() > 0) {
    error.clear();
    incoming_.consume(parser_.put(incoming_.data(), error));
  }
  if (!error) co_return;
  if (error != ParseFault::need_more) Explain(error);
  // The parser itself sets no limit on a chunk's first line, or on the trailers.
  if (incoming_.size() > site_.options.max_header_bytes) Explain(ParseFault::header_limit);
  const size_t count = co_await socket_.Read(incoming_.prepare(kReadBytes), deadline);
  incoming_.commit(count);
  if (std::chrono::steady_clock::now() > deadline) {
    throw ProtocolError(408, "the request was sent too slowly");
  }
}

void RequestReader::Explain(boost::system::error_code error) const {
  if (error == ParseFault::header_limit) {
    throw ProtocolError(
        431, "the headers exceed " + std::to_string(site_.options.max_header_bytes) + " bytes");
  }
  if (error == ParseFault::body_limit) {
    throw ProtocolError(413, "the body exceeds " + std::to_string(max_body_bytes_) + " bytes");
  }
  throw ProtocolError(400, "this is not a valid HTTP/1.1 request: " + error.message());
}

}  // namespace nibble::http
