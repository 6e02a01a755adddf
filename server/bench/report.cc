#include "server/bench/report.h"

#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace nibble::bench {
namespace {

constexpr size_t kMaxErrorsShown = 5;
constexpr double kBusyClientShare = 0.8;

std::string DumpJson(const nlohmann::json& value, int indent) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

std::string FormatRates(const Summary& summary) {
  std::string text =
      fmt::format("  throughput  {:.1f} output tokens/s, {:.2f} requests/s\n",
                  summary.output_tokens_per_second, summary.num_completed / summary.seconds);
  if (const auto& decode = summary.decode) {
    text += fmt::format("  decode      {:.1f} tokens/s in the {:.2f} s that all streams decoded",
                        decode->tokens_per_second, decode->seconds);
    if (decode->mean_context) text += fmt::format(", mean context {:.0f}", *decode->mean_context);
    text += '\n';
  }
  if (summary.prefill_tokens_per_second) {
    text += fmt::format("  prefill     {:.1f} tokens/s\n", *summary.prefill_tokens_per_second);
  }
  return text;
}

std::string FormatTimes(const char* name, const std::optional<Distribution>& times) {
  if (!times) return "";
  return fmt::format("  {:<12}{:>10.2f}{:>10.2f}{:>10.2f}{:>10.2f}\n", name, 1e3 * times->p50,
                     1e3 * times->p90, 1e3 * times->p99, 1e3 * times->max);
}

std::string FormatWarnings(const Summary& summary) {
  std::vector<std::pair<std::string, int>> errors(summary.errors.begin(), summary.errors.end());
  std::stable_sort(errors.begin(), errors.end(),
                   [](const auto& a, const auto& b) { return a.second > b.second; });
  errors.resize(std::min(errors.size(), kMaxErrorsShown));
  std::string text;
  for (const auto& [message, count] : errors) {
    text += fmt::format("  error       {} x {}\n", count, Printable(message));
  }
  if (summary.num_without_usage > 0) {
    text += fmt::format("  note        {} replies had no usage: each chunk counts as one token\n",
                        summary.num_without_usage);
  }
  if (summary.client_cpu_share > kBusyClientShare && summary.seconds > 1) {
    text += fmt::format("  note        this client was {:.0f}% busy, and may be the limit\n",
                        100 * summary.client_cpu_share);
  }
  return text;
}

nlohmann::json OrNull(const std::optional<double>& value) {
  return value ? nlohmann::json(*value) : nlohmann::json();
}

nlohmann::json MillisecondsJson(const std::optional<Distribution>& times) {
  nlohmann::json json;
  if (!times) return json;
  json["mean"] = 1e3 * times->mean;
  json["p50"] = 1e3 * times->p50;
  json["p90"] = 1e3 * times->p90;
  json["p99"] = 1e3 * times->p99;
  json["max"] = 1e3 * times->max;
  return json;
}

nlohmann::json DecodeJson(const std::optional<SteadyDecode>& decode) {
  nlohmann::json json;
  if (!decode) return json;
  json["seconds"] = decode->seconds;
  json["tokens_per_second"] = decode->tokens_per_second;
  json["mean_context"] = OrNull(decode->mean_context);
  json["longest_gap_ms"] = 1e3 * decode->longest_gap_seconds;
  return json;
}

nlohmann::json SummaryJson(const Summary& summary) {
  nlohmann::json json;
  if (summary.load.rate > 0) {
    json["rate"] = summary.load.rate;
  } else {
    json["concurrency"] = summary.load.concurrency;
  }
  json["seconds"] = summary.seconds;
  json["client_cpu_share"] = summary.client_cpu_share;
  json["completed"] = summary.num_completed;
  json["failed"] = summary.num_failed;
  json["cut"] = summary.num_cut;
  json["without_usage"] = summary.num_without_usage;
  json["errors"] = summary.errors;
  json["prompt_tokens"] = summary.tokens.prompt;
  json["cached_tokens"] = summary.tokens.cached;
  json["output_tokens"] = summary.tokens.output;
  json["requests_per_second"] = summary.num_completed / summary.seconds;
  json["output_tokens_per_second"] = summary.output_tokens_per_second;
  json["prefill_tokens_per_second"] = OrNull(summary.prefill_tokens_per_second);
  json["decode"] = DecodeJson(summary.decode);
  json["first_token_ms"] = MillisecondsJson(summary.first_token);
  json["inter_token_ms"] = MillisecondsJson(summary.inter_token);
  json["per_token_ms"] = MillisecondsJson(summary.per_token);
  json["request_ms"] = MillisecondsJson(summary.request);
  return json;
}

}  // namespace

std::string Printable(const std::string& text) {
  // Writing JSON replaces what is not UTF-8.
  auto clean = nlohmann::json::parse(DumpJson(text, -1)).get<std::string>();
  std::replace_if(
      clean.begin(), clean.end(), [](unsigned char c) { return c < ' ' || c == 0x7F; }, ' ');
  // The C1 controls, U+0080 to U+009F.
  for (size_t at = 0; (at = clean.find('\xc2', at)) != std::string::npos; ++at) {
    if (static_cast<unsigned char>(clean[at + 1]) < 0xa0) clean.replace(at, 2, " ");
  }
  for (const char* not_xml : {"\uFFFE", "\uFFFF"}) {
    for (size_t at = 0; (at = clean.find(not_xml, at)) != std::string::npos;) {
      clean.replace(at, 3, " ");
    }
  }
  return clean;
}

std::string DescribeLoad(const Load& load) {
  if (load.rate > 0) return fmt::format("{:g} requests/s", load.rate);
  return fmt::format("{} stream{}", load.concurrency, load.concurrency == 1 ? "" : "s");
}

std::string DescribePrompts(const Report& report) {
  if (!report.prompt_file.empty()) return "prompts from " + Printable(report.prompt_file);
  const PromptShape& shape = report.shape;
  std::string text = fmt::format("{} {} in", shape.input_len, shape.chat ? "words" : "tokens");
  if (shape.shared_prefix_len > 0) text += fmt::format(" ({} shared)", shape.shared_prefix_len);
  return text + fmt::format(", {} tokens out", shape.output_len);
}

std::string FormatSummary(const Summary& summary) {
  std::string text = fmt::format("{}: {} completed, {} failed", DescribeLoad(summary.load),
                                 summary.num_completed, summary.num_failed);
  if (summary.num_cut > 0) text += fmt::format(", {} cut short", summary.num_cut);
  text += fmt::format(" in {:.2f} s\n", summary.seconds);
  if (summary.first_token) {
    text += fmt::format("  tokens      {} prompt ({} cached), {} output\n", summary.tokens.prompt,
                        summary.tokens.cached, summary.tokens.output);
    text += FormatRates(summary);
    text += fmt::format("  {:<12}{:>10}{:>10}{:>10}{:>10}\n", "ms", "p50", "p90", "p99", "max");
    text += FormatTimes("first token", summary.first_token);
    text += FormatTimes("inter-token", summary.inter_token);
    text += FormatTimes("per token", summary.per_token);
    text += FormatTimes("request", summary.request);
  }
  return text + FormatWarnings(summary);
}

std::string FormatJson(const Report& report) {
  nlohmann::json json;
  json["server"] = report.server;
  json["model"] = report.options.model;
  json["temperature"] = report.options.temperature;
  json["top_p"] = report.options.top_p;
  json["ignore_eos"] = report.options.ignore_eos;
  json["seed"] = report.seed;
  json["chat"] = report.shape.chat;
  json["output_len"] = report.shape.output_len;
  if (report.prompt_file.empty()) {
    json["input_len"] = report.shape.input_len;
    json["shared_prefix_len"] = report.shape.shared_prefix_len;
  } else {
    json["prompts"] = report.prompt_file;
  }
  for (const Summary& point : report.points) json["points"].push_back(SummaryJson(point));
  return DumpJson(json, 2) + '\n';
}

}  // namespace nibble::bench
