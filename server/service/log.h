// The form of the server's log: lines of text, or one JSON object a line. In neither can a message
// or a field pass for another line, or drive a terminal.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <variant>

namespace nibble {

enum class LogFormat { kText, kJson };

// Applies to spdlog's default logger. Call it before other threads log.
void SetUpLog(LogFormat format, bool logs_requests);

struct LogField {
  std::string_view name;
  std::variant<std::string_view, int64_t, double> value;  // A real number is finite.
};

// One line about a request, at the level info. Neither keys nor prompts belong in it.
void LogRequest(std::string_view message, std::initializer_list<LogField> fields);

}  // namespace nibble
