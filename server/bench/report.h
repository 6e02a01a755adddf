// A load test's figures as text, JSON and a chart.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/bench/summary.h"

namespace nibble::bench {

struct Report {
  std::string server;
  std::string prompt_file;  // Empty for synthetic prompts.
  PromptShape shape;
  RequestOptions options;
  uint64_t seed = 0;
  std::vector<Summary> points;
};

// Valid UTF-8 on one line, with nothing that could drive a terminal or break XML.
std::string Printable(const std::string& text);

// "16 streams" or "2.5 requests/s".
std::string DescribeLoad(const Load& load);

std::string DescribePrompts(const Report& report);

std::string FormatSummary(const Summary& summary);

std::string FormatJson(const Report& report);

// An SVG of latency against throughput, with a mark for each point.
std::string DrawChart(const Report& report);

}  // namespace nibble::bench
