#include "server/service/log.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

namespace nibble {
namespace {

LogFormat log_format = LogFormat::kText;
bool log_has_requests = true;

// In place of a function's name, it marks a message that is in the log's format already.
constexpr char kFormattedMark[] = "formatted";

// All in ASCII, since terminals obey some other characters.
std::string LogQuote(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string LogValue(const LogField& field) {
  if (const auto* integer = std::get_if<int64_t>(&field.value)) return std::to_string(*integer);
  if (const auto* real = std::get_if<double>(&field.value)) return fmt::format("{:.1f}", *real);
  const auto text = std::get<std::string_view>(field.value);
  const bool is_word = !text.empty() && std::all_of(text.begin(), text.end(), [](char c) {
    return c > ' ' && c <= '~' && c != '"' && c != '=' && c != '\\';
  });
  return is_word && log_format == LogFormat::kText ? std::string(text) : LogQuote(text);
}

// Further lines are indented, and other control characters (C0, DEL and C1) are spelled out.
std::string LogPlainText(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_c1 = text[i] == '\xc2' && i + 1 < text.size() && (text[i + 1] & 0xe0) == 0x80;
    const auto byte = static_cast<unsigned char>(text[is_c1 ? ++i : i]);
    if (byte == '\n') {
      plain += i + 1 == text.size() || text[i + 1] == '\n' ? "\n" : "\n  ";
    } else if (is_c1 || byte < ' ' || byte == 0x7f) {
      plain += fmt::format("\\u{:04x}", byte);
    } else {
      plain += text[i];
    }
  }
  return plain;
}

class LogMessageFlag final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    std::string text(message.payload.data(), message.payload.size());
    if (message.source.funcname != kFormattedMark) {
      text = log_format == LogFormat::kJson ? LogQuote(text) : LogPlainText(text);
    }
    out.append(text.data(), text.data() + text.size());
  }

  std::unique_ptr<spdlog::custom_flag_formatter> clone() const override {
    return std::make_unique<LogMessageFlag>();
  }
};

}  // namespace

void SetUpLog(LogFormat format, bool logs_requests) {
  log_format = format;
  log_has_requests = logs_requests;
  const bool is_json = format == LogFormat::kJson;
  auto formatter = std::make_unique<spdlog::pattern_formatter>(
      is_json ? spdlog::pattern_time_type::utc : spdlog::pattern_time_type::local);
  formatter->add_flag<LogMessageFlag>('*').set_pattern(
      is_json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l","message":%*})"
              : "%Y-%m-%d %H:%M:%S.%e %^%l%$ %*");
  spdlog::set_formatter(std::move(formatter));
}

void LogRequest(std::string_view message, std::initializer_list<LogField> fields) {
  if (!log_has_requests || !spdlog::should_log(spdlog::level::info)) return;
  const bool is_json = log_format == LogFormat::kJson;
  std::string line = is_json ? LogQuote(message) : std::string(message);
  for (const LogField& field : fields) {
    line.append(is_json ? ",\"" : " ").append(field.name).append(is_json ? "\":" : "=");
    line.append(LogValue(field));
  }
  spdlog::log(spdlog::source_loc("", 0, kFormattedMark), spdlog::level::info, "{}", line);
}

}  // namespace nibble
