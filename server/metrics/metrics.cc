#include "server/metrics/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <array>
#include <chrono>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

namespace nibble {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using Buckets = Histogram::BucketBoundaries;

// Fine at the low end, where a GPU's steps of 2 ms fall, and long enough for a CPU's prompts.
Buckets TokenSeconds() {
  return {0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15,
          0.25,  0.5,   0.75,  1,     2.5,    5,    7.5,   10,   20,   40,   80,    160, 640};
}

Buckets RequestSeconds() {
  return {0.005, 0.01, 0.025, 0.05, 0.1, 0.3, 0.5, 1,   1.5, 2,   2.5,
          5,     10,   15,    20,   30,  60,  120, 240, 480, 960, 1920};
}

// 1, 2, 5, 10, 20, 50 and so on, up to the context.
Buckets TokenCounts(int max_context) {
  Buckets buckets;
  for (int64_t decade = 1;; decade *= 10) {
    for (const int step : {1, 2, 5}) {
      buckets.push_back(static_cast<double>(decade * step));
      if (decade * step >= max_context) return buckets;
    }
  }
}

constexpr std::pair<ErrorKind, std::string_view> kRefusalReasons[] = {
    {ErrorKind::kInvalidArgument, "invalid"},
    {ErrorKind::kContextOverflow, "too_long"},
    {ErrorKind::kUnauthenticated, "unauthenticated"},
    {ErrorKind::kPermissionDenied, "forbidden"},
    {ErrorKind::kNotFound, "not_found"},
    {ErrorKind::kOverloaded, "overloaded"},
    {ErrorKind::kUnavailable, "unavailable"},
    {ErrorKind::kInternal, "internal"}};

void RaiseTo(Counter& counter, int64_t total) {
  counter.Increment(static_cast<double>(total) - counter.Value());
}

}  // namespace

std::string_view RefusalReason(ErrorKind kind) {
  for (const auto& [listed, reason] : kRefusalReasons) {
    if (listed == kind) return reason;
  }
  return "internal";
}

// Names series in one registry, all with the same labels.
class MetricCatalog {
 public:
  explicit MetricCatalog(prometheus::Labels labels) : labels_(std::move(labels)) {}

  Counter& AddCounter(const char* name, const char* help, const prometheus::Labels& more = {}) {
    return Describe(prometheus::BuildCounter(), name, help).Add(more);
  }
  Gauge& AddGauge(const char* name, const char* help, const prometheus::Labels& more = {}) {
    return Describe(prometheus::BuildGauge(), name, help).Add(more);
  }
  Histogram& AddHistogram(const char* name, const char* help, const Buckets& buckets) {
    return Describe(prometheus::BuildHistogram(), name, help).Add({}, buckets);
  }

  std::string Render() const { return prometheus::TextSerializer().Serialize(registry_.Collect()); }

 private:
  template <typename Metric>
  prometheus::Family<Metric>& Describe(prometheus::detail::Builder<Metric> builder,
                                       const char* name, const char* help) {
    return builder.Name(std::string("vllm:") + name).Help(help).Labels(labels_).Register(registry_);
  }

  const prometheus::Labels labels_;
  prometheus::Registry registry_;
};

namespace {

std::string JoinWithCommas(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text.append(text.empty() ? "" : ",").append(name);
  return text;
}

// Routers read its labels, and trust the series with the latest time. Made anew for each scrape, it
// is always one series.
std::string RenderAdapterInfo(const EngineStats& engine, int max_adapters) {
  const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
  MetricCatalog catalog({{"max_lora", std::to_string(max_adapters)},
                         {"running_lora_adapters", JoinWithCommas(engine.running_adapters)},
                         {"waiting_lora_adapters", JoinWithCommas(engine.waiting_adapters)}});
  catalog.AddGauge("lora_requests_info", "The adapters in use, at this Unix time.")
      .Set(now.count());
  return catalog.Render();
}

}  // namespace

struct Metrics::Series : MetricCatalog {
  Series(const std::string& model_name, int max_context)
      : MetricCatalog({{"model_name", model_name}, {"engine", "0"}}),
        counts(TokenCounts(max_context)) {}

  Counter* AddOutcome(const char* reason) {
    return &AddCounter("request_success_total", "Finished choices.", {{"finished_reason", reason}});
  }

  const Buckets counts;
  int max_adapters = 0;
  std::mutex render_mutex;

  Gauge& running = AddGauge("num_requests_running", "Sequences in the running batch.");
  Gauge& waiting = AddGauge("num_requests_waiting", "Sequences in the queue.");
  Gauge& kv_usage = AddGauge("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.");

  Counter& prompt_tokens = AddCounter("prompt_tokens_total", "Prompt tokens, cached or not.");
  Counter& generated_tokens = AddCounter("generation_tokens_total", "Generated tokens.");
  Counter& prefix_queries = AddCounter("prefix_cache_queries_total", "Tokens looked up.");
  Counter& prefix_hits = AddCounter("prefix_cache_hits_total", "Tokens found in the cache.");
  Counter& preemptions = AddCounter("num_preemptions_total", "Sequences dropped to be resumed.");
  Counter& drafts = AddCounter("spec_decode_num_drafts_total", "Speculated runs of tokens.");
  Counter& draft_tokens = AddCounter("spec_decode_num_draft_tokens_total", "Speculated tokens.");
  Counter& accepted_tokens =
      AddCounter("spec_decode_num_accepted_tokens_total", "Speculated tokens that were kept.");
  // In the order of Outcome.
  std::array<Counter*, 4> outcomes = {AddOutcome("stop"), AddOutcome("length"), AddOutcome("abort"),
                                      AddOutcome("error")};
  std::map<std::string_view, Counter*> refusals;  // By reason.

  Histogram& first_token = AddHistogram("time_to_first_token_seconds",
                                        "From arrival to the first token.", TokenSeconds());
  Histogram& next_token = AddHistogram("inter_token_latency_seconds",
                                       "Between steps that gave a token.", TokenSeconds());
  Histogram& mean_token = AddHistogram("request_time_per_output_token_seconds",
                                       "Mean time of a choice's later tokens.", TokenSeconds());
  Histogram& queue_time =
      AddHistogram("request_queue_time_seconds", "Time in the queue.", RequestSeconds());
  Histogram& prefill_time = AddHistogram("request_prefill_time_seconds",
                                         "From the queue to the first token.", RequestSeconds());
  Histogram& decode_time = AddHistogram("request_decode_time_seconds",
                                        "From the first token to the last.", RequestSeconds());
  Histogram& inference_time =
      AddHistogram("request_inference_time_seconds", "Prefill and decode.", RequestSeconds());
  Histogram& total_time = AddHistogram("e2e_request_latency_seconds",
                                       "From arrival to the last token.", RequestSeconds());
  Histogram& prompt_length = AddHistogram("request_prompt_tokens", "Tokens in a prompt.", counts);
  Histogram& reply_length = AddHistogram("request_generation_tokens", "Tokens in a reply.", counts);
};

Metrics::Metrics(const std::string& model_name, const BackendInfo& backend)
    : series_(std::make_unique<Series>(model_name, backend.max_context)) {
  series_->max_adapters = backend.max_adapters;
  const prometheus::Labels shape = {{"block_size", std::to_string(backend.page_size)},
                                    {"num_gpu_blocks", std::to_string(backend.num_pages)}};
  series_->AddGauge("cache_config_info", "The KV cache's pages, on any device.", shape).Set(1);
  for (const auto& [kind, reason] : kRefusalReasons) {
    series_->refusals[reason] = &series_->AddCounter(
        "request_refused_total", "Requests turned away.", {{"reason", std::string(reason)}});
  }
}

Metrics::~Metrics() = default;

void Metrics::CountRefusal(ErrorKind kind) {
  series_->refusals.at(RefusalReason(kind))->Increment();
}

void Metrics::CountTokens(int64_t prompt_tokens, int64_t generated_tokens) {
  series_->prompt_tokens.Increment(static_cast<double>(prompt_tokens));
  series_->generated_tokens.Increment(static_cast<double>(generated_tokens));
}

void Metrics::ObserveFirstToken(double seconds) { series_->first_token.Observe(seconds); }
void Metrics::ObserveNextToken(double seconds) { series_->next_token.Observe(seconds); }

void Metrics::ObserveChoice(const ChoiceRecord& record) {
  Series& series = *series_;
  series.outcomes.at(static_cast<size_t>(record.outcome))->Increment();
  if (record.outcome != Outcome::kStop && record.outcome != Outcome::kLength) return;
  const auto generated = static_cast<double>(record.generated_tokens);
  series.prompt_length.Observe(static_cast<double>(record.prompt_tokens));
  series.reply_length.Observe(generated);
  series.queue_time.Observe(record.queue_seconds);
  series.prefill_time.Observe(record.prefill_seconds);
  series.decode_time.Observe(record.decode_seconds);
  series.inference_time.Observe(record.prefill_seconds + record.decode_seconds);
  series.total_time.Observe(record.total_seconds);
  if (generated > 1) series.mean_token.Observe(record.decode_seconds / (generated - 1));
}

std::string Metrics::Render(const EngineStats& engine) {
  Series& series = *series_;
  const std::lock_guard lock(series.render_mutex);
  series.running.Set(engine.num_running);
  series.waiting.Set(engine.num_waiting);
  series.kv_usage.Set(engine.kv_usage);
  RaiseTo(series.prefix_queries, engine.counters.prefix_query_tokens);
  RaiseTo(series.prefix_hits, engine.counters.prefix_hit_tokens);
  RaiseTo(series.preemptions, engine.counters.preemptions);
  RaiseTo(series.drafts, engine.counters.drafts);
  RaiseTo(series.draft_tokens, engine.counters.draft_tokens);
  RaiseTo(series.accepted_tokens, engine.counters.accepted_draft_tokens);
  return series.Render() +
         (series.max_adapters > 0 ? RenderAdapterInfo(engine, series.max_adapters) : "");
}

}  // namespace nibble
