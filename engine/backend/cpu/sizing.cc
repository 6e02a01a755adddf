#include "engine/backend/cpu/sizing.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <numeric>
#include <string>

#include "engine/backend/cpu/adapter_slots.h"
#include "engine/backend/cpu/lowering.h"
#include "engine/base/error.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/packed_weights.h"

namespace nibble::cpu {
namespace {

// Past a few dozen rows a CPU is bound by arithmetic, and more streams only slow each other.
constexpr int kDefaultSequences = 64;
constexpr int kMaxDefaultStepTokens = 512;
constexpr double kDefaultStepSeconds = 2;
// Scoring a prompt reads the head once for this many rows.
constexpr int kMinLogitRows = 64;
// Reusable prefixes fill any cache in time, so it grows past this only to hold one whole context.
constexpr int64_t kDefaultCacheBytes = int64_t{4} << 30;
constexpr double kDefaultShareOfMemory = 0.6;
constexpr double kDefaultTrainingShare = 0.25;

// Typical of memory; measuring it would take too long.
constexpr double kCoreReadBytesPerSecond = 15e9;
constexpr int kCoresThatFillMemory = 8;
// What prompts may add to a step: a pause that a reader hardly notices or, on a slow machine,
// enough rows that reading and unpacking the weights is a small part of it.
constexpr double kMinBudgetSeconds = 0.15;
constexpr int kMinBudgetRows = 64;
// With its own token a sequence then has 16 rows, over which the weights are spread thin enough.
constexpr int kMaxDraftTokens = 15;
// While both run, training gets two thirds of the time, or more where a reply would still come
// faster than it can be read.
constexpr double kStepsPerTrainingSlice = 2;
constexpr double kMinTrainingSliceSeconds = 0.05;

std::string Mebibytes(int64_t bytes) { return std::to_string(bytes >> 20) + " MiB"; }

// "AVX-512" and "avx512" are one name.
std::string PlainName(const std::string& name) {
  std::string plain;
  for (const unsigned char letter : name) {
    if (letter != '-' && letter != '_') plain += static_cast<char>(std::tolower(letter));
  }
  return plain;
}

StepCost EstimateCost(const Program& program, int64_t weight_bytes, const Machine& machine) {
  const auto seconds_for = [&](const WeightSource& weights) {
    return 1.0 * weights.rows() * weights.cols() / machine.speed.For(weights.format()) /
           machine.num_threads;
  };
  StepCost cost;
  for (const Op& op : program.ops) {
    if (const auto* linear = std::get_if<LinearOp>(&op)) {
      cost.seconds_per_token += seconds_for(*linear->weights);
    } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      const AttentionShape& shape = attention->shape;
      cost.seconds_per_pair +=
          2.0 * shape.num_heads * shape.head_dim / machine.speed.plain / machine.num_threads;
    }
  }
  // A few rows hardly overlap their arithmetic with the reading, so the two add up.
  cost.seconds_per_step =
      weight_bytes / kCoreReadBytesPerSecond / std::min(machine.num_threads, kCoresThatFillMemory);
  cost.seconds_per_logit_row = seconds_for(*std::get<LogitsOp>(program.ops.back()).head);
  cost.budget_seconds = std::max(kMinBudgetSeconds, kMinBudgetRows * cost.seconds_per_token);
  return cost;
}

void ChooseStepLimits(const BackendOptions& options, BackendInfo& info) {
  info.max_sequences = options.max_sequences > 0 ? options.max_sequences : kDefaultSequences;
  info.max_step_tokens = options.max_step_tokens;
  if (info.max_step_tokens <= 0) {
    // A power of two, so that noise in the measured speed seldom changes it.
    const auto tokens = static_cast<unsigned>(
        std::min<double>(kDefaultStepSeconds / info.cost.seconds_per_token, kMaxDefaultStepTokens));
    info.max_step_tokens = std::max<int>(std::bit_floor(tokens), info.max_sequences);
  }
  info.max_sequences = std::min(info.max_sequences, info.max_step_tokens);
  info.max_logit_rows = std::min(std::max(info.max_sequences, kMinLogitRows), info.max_step_tokens);
}

int64_t ActivationBytes(const Program& program, const BackendInfo& info) {
  const int64_t width =
      std::accumulate(program.value_widths.begin(), program.value_widths.end(), int64_t{0});
  const int64_t logits = int64_t{info.max_logit_rows} * program.vocab_size;
  return (width * info.max_step_tokens + logits) * int64_t{sizeof(float)};
}

int64_t AdapterBytes(const Program& program, const BackendInfo& info) {
  return info.max_adapters * AdapterSlots::SlotFloats(LoraSites(program), info.max_adapter_rank) *
         sizeof(float);
}

// A default share leaves alone the cache that the options ask for.
void ReserveTraining(const BackendOptions& options, int64_t page_bytes, int64_t spare_bytes,
                     BackendInfo& info) {
  if (!options.training_bytes) return;
  const double cache_bytes = (1.0 * options.kv_cache_tokens / kPageSize + 1) * page_bytes;
  info.training_bytes =
      *options.training_bytes > 0
          ? *options.training_bytes
          : static_cast<int64_t>(kDefaultTrainingShare * std::max(spare_bytes - cache_bytes, 0.0));
  if (info.training_bytes > spare_bytes - page_bytes) {
    throw Error(ErrorKind::kInvalidArgument,
                "--training-memory is " + Mebibytes(info.training_bytes) + ", but only " +
                    Mebibytes(spare_bytes - page_bytes) + " of memory are left");
  }
  const StepCost& cost = info.cost;
  const double step_seconds =
      cost.seconds_per_step + cost.seconds_per_token + cost.seconds_per_logit_row;
  info.training_slice_seconds =
      std::max(kMinTrainingSliceSeconds, kStepsPerTrainingSlice * step_seconds);
}

int64_t ChoosePages(const BackendOptions& options, int max_sequences, int64_t page_bytes,
                    int64_t spare_bytes) {
  if (options.kv_cache_tokens > 0) {
    const int64_t pages = (options.kv_cache_tokens - 1) / kPageSize + 1;
    if (pages <= spare_bytes / page_bytes) return pages;
    throw Error(ErrorKind::kInvalidArgument,
                "--kv-cache-tokens " + std::to_string(options.kv_cache_tokens) +
                    " does not fit: the " + Mebibytes(spare_bytes) + " of memory left hold " +
                    std::to_string(spare_bytes / page_bytes * kPageSize) + " tokens");
  }
  const auto context_pages = DivideUp<int64_t>(options.max_context, kPageSize);
  const int64_t wanted =
      std::clamp(kDefaultCacheBytes / page_bytes, context_pages, context_pages * max_sequences);
  const auto affordable = static_cast<int64_t>(kDefaultShareOfMemory * spare_bytes / page_bytes);
  return std::max<int64_t>(std::min(wanted, affordable), 1);
}

}  // namespace

const KernelTable& ChooseKernels(const BackendOptions& options) {
  const std::vector<const KernelTable*> tables = SupportedKernels();
  const std::string wanted = PlainName(options.cpu_kernels);
  if (wanted.empty() || wanted == "auto") {
    return options.portable_kernels ? *tables.back() : *tables.front();
  }
  std::string choices = "auto";
  for (const KernelTable* table : tables) {
    if (PlainName(table->name) == wanted) return *table;
    choices += ", " + PlainName(table->name);
  }
  throw Error(ErrorKind::kInvalidArgument,
              "--cpu-kernels is " + options.cpu_kernels + ", but this CPU runs only: " + choices);
}

bool CacheStartsResident(const BackendOptions& options, const BackendInfo& info,
                         int64_t available_bytes) {
  return options.kv_cache_tokens > 0 && info.kv_cache_bytes <= kDefaultCacheBytes &&
         info.kv_cache_bytes <= static_cast<int64_t>(kDefaultShareOfMemory * available_bytes);
}

CacheLayout::CacheLayout(const Program& program) : page_strides(program.cache_windows.size()) {
  for (const Op& op : program.ops) {
    if (const auto* attention = std::get_if<AttentionOp>(&op)) {
      layer_offsets.push_back(page_strides[attention->cache_group]);
      page_strides[attention->cache_group] += PageElements(attention->shape);
    }
  }
  // An odd number of 4 KiB units, or one head's pages would compete for a few sets of each cache.
  constexpr size_t kUnit = 4096 / sizeof(uint16_t);
  for (size_t& stride : page_strides) stride = (DivideUp(stride, kUnit) | 1) * kUnit;
}

BackendInfo ChooseLimits(const Program& program, const BackendOptions& options,
                         const Machine& machine) {
  BackendInfo info;
  info.device = "CPU, " + std::to_string(machine.num_threads) +
                (machine.num_threads == 1 ? " thread, " : " threads, ") + machine.instruction_set;
  info.weight_bytes = PackedWeights::SizeBytes(WeightsInOrderOfUse(program));
  info.cost = EstimateCost(program, info.weight_bytes, machine);
  info.max_draft_tokens = kMaxDraftTokens;
  info.max_adapters = options.max_adapters;
  info.max_adapter_rank = options.max_adapters > 0 ? options.max_adapter_rank : 0;
  ChooseStepLimits(options, info);

  const std::vector<size_t> strides = CacheLayout(program).page_strides;
  const int64_t page_bytes =
      std::max<size_t>(std::accumulate(strides.begin(), strides.end(), size_t{0}), 1) *
      sizeof(uint16_t);
  const int64_t fixed_bytes =
      info.weight_bytes + ActivationBytes(program, info) + AdapterBytes(program, info);
  if (fixed_bytes + page_bytes > machine.available_bytes) {
    throw Error(ErrorKind::kUnavailable,
                "the model needs " + Mebibytes(fixed_bytes + page_bytes) + " of memory and " +
                    Mebibytes(machine.available_bytes) +
                    " are available; try --quantization int4, a lower --max-num-batched-tokens" +
                    (info.max_adapters > 0 ? " or --max-loras," : "") + " or a smaller model");
  }
  const int64_t spare_bytes = machine.available_bytes - fixed_bytes;
  ReserveTraining(options, page_bytes, spare_bytes, info);
  const int64_t pages =
      ChoosePages(options, info.max_sequences, page_bytes, spare_bytes - info.training_bytes);
  info.page_size = kPageSize;
  info.num_pages = static_cast<int>(pages);
  info.kv_cache_bytes = pages * page_bytes;
  info.max_context = static_cast<int>(std::min<int64_t>(options.max_context, pages * kPageSize));
  return info;
}

}  // namespace nibble::cpu
