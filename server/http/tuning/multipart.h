// Splits a multipart/form-data body (RFC 7578) into its parts, without copying their content.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nibble::http {

constexpr size_t kMaxFormParts = 16;
constexpr size_t kMaxPartHeaderBytes = 4096;

struct FormPart {
  std::string name;
  std::optional<std::string> filename;  // Any bytes that the client chose.
  std::string_view content;             // A piece of the body.
};

// `content_type` is the request's header. Takes time linear in the body. Throws
// Error(kInvalidArgument), also for a body that was cut short.
std::vector<FormPart> ParseMultipart(std::string_view content_type, std::string_view body);

}  // namespace nibble::http
