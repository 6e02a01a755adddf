#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <cmath>

#include "server/bench/report.h"

namespace nibble::bench {
namespace {

// In pixels. Two panels stand side by side, each with a margin on its left for the axis.
constexpr int kPanelWidth = 360;
constexpr int kPanelMargin = 64;
constexpr int kPanelTop = 100;
constexpr int kPanelBottom = 340;
constexpr int kChartWidth = 2 * (kPanelMargin + kPanelWidth) + 32;
constexpr int kChartHeight = kPanelBottom + 56;

struct Series {
  const char* name;
  const char* colour;
  double Distribution::*seconds;
};
constexpr Series kMedian = {"p50", "#0b62a4", &Distribution::p50};
constexpr Series kTail = {"p99", "#d9822b", &Distribution::p99};

struct Mark {
  Load load;
  double throughput;
  Distribution times;
};

// Runs from 0 past the largest value, in about five round steps.
struct Axis {
  explicit Axis(double largest) {
    const double rough = largest > 0 ? largest / 5 : 1;
    const double power = std::pow(10, std::floor(std::log10(rough)));
    step = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : 2);
    num_steps = static_cast<int>(largest / step) + 1;
  }

  double Share(double value) const { return value / (step * num_steps); }

  double step;
  int num_steps;
};

std::string EscapeXml(const std::string& text) {
  std::string escaped;
  for (const char c : Printable(text)) {
    escaped += c == '&' ? "&amp;" : c == '<' ? "&lt;" : c == '>' ? "&gt;" : std::string(1, c);
  }
  return escaped;
}

std::string SvgText(double x, double y, const std::string& text, const std::string& attributes) {
  return fmt::format("<text x='{:.1f}' y='{:.1f}' {}>{}</text>\n", x, y, attributes,
                     EscapeXml(text));
}

class Panel {
 public:
  Panel(int index, std::vector<Mark> marks)
      : left_(kPanelMargin + index * (kPanelMargin + kPanelWidth)),
        marks_(std::move(marks)),
        throughput_(Largest([](const Mark& mark) { return mark.throughput; })),
        milliseconds_(Largest([](const Mark& mark) { return 1e3 * mark.times.p99; })) {}

  std::string Draw(const std::string& title) const {
    return SvgText(left_, kPanelTop - 16, title, "font-weight='bold'") + DrawAxes() +
           DrawSeries(kTail, 0) + DrawSeries(kMedian, 1) + DrawLabels();
  }

 private:
  double Largest(double (*value)(const Mark&)) const {
    double largest = 0;
    for (const Mark& mark : marks_) largest = std::max(largest, value(mark));
    return largest;
  }

  double X(double throughput) const { return left_ + kPanelWidth * throughput_.Share(throughput); }

  double Y(double milliseconds) const {
    return kPanelBottom - (kPanelBottom - kPanelTop) * milliseconds_.Share(milliseconds);
  }

  std::string DrawAxes() const {
    std::string svg;
    for (int i = 0; i <= milliseconds_.num_steps; ++i) {
      const double value = i * milliseconds_.step;
      svg += fmt::format("<path d='M{} {:.1f}h{}' stroke='{}'/>\n", left_, Y(value), kPanelWidth,
                         i == 0 ? "#555" : "#ddd");
      svg += SvgText(left_ - 8, Y(value) + 4, fmt::format("{:g}", value), "text-anchor='end'");
    }
    for (int i = 0; i <= throughput_.num_steps; ++i) {
      const double value = i * throughput_.step;
      svg +=
          SvgText(X(value), kPanelBottom + 18, fmt::format("{:g}", value), "text-anchor='middle'");
    }
    return svg + SvgText(left_ + kPanelWidth / 2.0, kPanelBottom + 40, "Output tokens/s",
                         "text-anchor='middle'");
  }

  std::string DrawSeries(const Series& series, int place_in_legend) const {
    std::string points;
    std::string svg;
    for (const Mark& mark : marks_) {
      const double x = X(mark.throughput);
      const double y = Y(1e3 * mark.times.*series.seconds);
      points += fmt::format("{:.1f},{:.1f} ", x, y);
      svg +=
          fmt::format("<circle cx='{:.1f}' cy='{:.1f}' r='3.5' fill='{}'/>\n", x, y, series.colour);
    }
    svg += fmt::format("<polyline points='{}' fill='none' stroke='{}' stroke-width='2'/>\n", points,
                       series.colour);
    return svg +
           SvgText(left_ + kPanelWidth - 36 * place_in_legend, kPanelTop - 16, series.name,
                   fmt::format("text-anchor='end' font-weight='bold' fill='{}'", series.colour));
  }

  std::string DrawLabels() const {
    std::string svg;
    for (const Mark& mark : marks_) {
      const Load& load = mark.load;
      svg += SvgText(X(mark.throughput) - 6, Y(1e3 * mark.times.p99) - 6,
                     fmt::format("{:g}", load.rate > 0 ? load.rate : load.concurrency),
                     "text-anchor='end'");
    }
    return svg;
  }

  const int left_;
  const std::vector<Mark> marks_;
  const Axis throughput_;
  const Axis milliseconds_;
};

std::vector<Mark> MarksOf(const Report& report, std::optional<Distribution> Summary::*figure) {
  std::vector<Mark> marks;
  for (const Summary& point : report.points) {
    const std::optional<Distribution>& times = point.*figure;
    if (times) marks.push_back({point.load, point.output_tokens_per_second, *times});
  }
  const auto by_load = [](const Mark& a, const Mark& b) {
    return a.load.rate + a.load.concurrency < b.load.rate + b.load.concurrency;
  };
  std::stable_sort(marks.begin(), marks.end(), by_load);
  return marks;
}

}  // namespace

std::string DrawChart(const Report& report) {
  const bool by_rate = !report.points.empty() && report.points.front().load.rate > 0;
  const std::string caption =
      fmt::format("{}. Points are labelled with {}.", DescribePrompts(report),
                  by_rate ? "requests/s" : "their number of streams");
  return fmt::format(
             "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' "
             "viewBox='0 0 {0} {1}' font-family='sans-serif' font-size='12' fill='#222'>\n"
             "<rect width='{0}' height='{1}' fill='white'/>\n",
             kChartWidth, kChartHeight) +
         SvgText(kPanelMargin, 30, report.options.model, "font-size='16' font-weight='bold'") +
         SvgText(kPanelMargin, 50, caption, "fill='#555'") +
         Panel(0, MarksOf(report, &Summary::per_token)).Draw("Time per output token, ms") +
         Panel(1, MarksOf(report, &Summary::first_token)).Draw("Time to first token, ms") +
         "</svg>\n";
}

}  // namespace nibble::bench
