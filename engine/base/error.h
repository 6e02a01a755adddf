// The one exception type that crosses module boundaries. Its kind maps to one HTTP status and one
// gRPC status.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace nibble {

enum class ErrorKind {
  kInvalidArgument,  // The caller's input is wrong, or asks for what we cannot honour.
  kContextOverflow,  // The prompt does not fit the context.
  kUnauthenticated,
  kPermissionDenied,  // The key is valid, but not for this.
  kNotFound,
  kOverloaded,   // The queue is full; try again later.
  kUnavailable,  // Starting, draining, or a remote service is out of reach.
  kBadModel,     // A model file is missing, broken or of a kind that we do not serve.
  kInternal,
};

class Error : public std::runtime_error {
 public:
  // `message` says what, where and what to do; `field` names the request field at fault, if any.
  Error(ErrorKind kind, const std::string& message, std::string field = {})
      : std::runtime_error(message), kind_(kind), field_(std::move(field)) {}

  ErrorKind kind() const { return kind_; }
  const std::string& field() const { return field_; }

 private:
  ErrorKind kind_;
  std::string field_;
};

}  // namespace nibble
