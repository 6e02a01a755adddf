// The seam between the engine and a device. A back end owns the packed weights, the KV cache's
// memory and all scratch space, and allocates nothing after it is made.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/backend/step_plan.h"
#include "engine/backend/trainer.h"
#include "engine/base/error.h"
#include "engine/model/program.h"

namespace nibble {

enum class Device { kAuto, kCpu, kCuda };

// Zero, or nothing, lets the back end choose.
struct BackendOptions {
  Device device = Device::kAuto;
  std::optional<DType> dtype;  // Of activations and the KV cache on a GPU.
  bool fp8_kv_cache = false;   // Keys and values in 8 bits instead; needs a GPU.
  int threads = 0;
  int max_context = 0;  // Required: the longest sequence wanted.
  int max_sequences = 0;
  int max_step_tokens = 0;
  int64_t kv_cache_tokens = 0;
  double gpu_memory_utilization = 0.9;
  bool portable_kernels = false;  // Run the kernels that every GPU, or every CPU, has.
  std::string cpu_kernels;  // An instruction set, such as "avx2"; empty or "auto" is the best.
  int max_adapters = 0;     // Slots: how many one step may use. 0 serves none, at no cost.
  int max_adapter_rank = 16;
  // If set, memory is kept from the KV cache for one Trainer at a time: this much, or at 0 a share.
  std::optional<int64_t> training_bytes;
};

// Predicts a step's duration. Only its rough size matters: it bounds how long a prompt may hold up
// the running streams.
struct StepCost {
  double seconds_per_step = 0;  // What a step costs however few its rows: reading the weights.
  double seconds_per_token = 0;
  double seconds_per_pair = 0;       // For each pair of a prefilled query and a key that it sees.
  double budget_seconds = 0;         // What prefill may add to a step in which others decode.
  double seconds_per_logit_row = 0;  // What a row costs more if its logits are wanted.
};

// What a back end chose. A plan stays within these limits.
struct BackendInfo {
  std::string device;  // For people: "NVIDIA H100 80GB HBM3, bf16", "CPU, 2 threads, AVX2".
  int64_t weight_bytes = 0;
  int64_t kv_cache_bytes = 0;
  int page_size = 0;           // In tokens.
  int num_pages = 0;           // In each cache group.
  int max_context = 0;         // As asked, or less when the cache could not hold one such sequence.
  int max_sequences = 0;       // Chunks in a step.
  int max_step_tokens = 0;     // Rows in a step.
  int max_logit_rows = 0;      // At least max_sequences.
  bool overlaps_host = false;  // Forward and Sample return before their work is done.
  StepCost cost;
  // For one sequence in one step. With its own token that is 8 rows, which a GPU runs as one.
  int max_draft_tokens = 7;
  int max_adapters = 0;
  int max_adapter_rank = 0;
  int64_t training_bytes = 0;
  double training_slice_seconds = 0;  // What training should add, at most, between two steps.
};

// One thread calls Forward, Sample and Collect once each for every step, in that order, with one
// freedom: the next step's Forward may come before this step's Collect. Steps run in order, so a
// page may be given to another sequence as soon as no later plan names it for the old one.
// Arguments are copied before a call returns. A device fault throws, and is final.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual const BackendInfo& info() const = 0;
  virtual void Forward(const StepPlan& plan) = 0;
  virtual void Sample(const SamplePlan& plan) = 0;
  // Waits for the last Sample. The results are valid until the next one.
  virtual std::span<const SampleResult> Collect() = 0;
  // Waits for the last Forward, and copies the vocab_size logits of its logit_rows[index].
  virtual void ReadLogits(int index, std::span<float> out) = 0;

  // Fills a slot for the plans that follow; a step in flight keeps what the slot held. The adapter
  // fits the program and info().max_adapter_rank.
  virtual void LoadAdapter(int /*slot*/, const Adapter& /*adapter*/) {
    throw Error(ErrorKind::kInternal, "this back end has no slot for an adapter");
  }
  // Throws Error(kInvalidArgument), with the bytes needed and reserved, if it does not fit. That
  // leaves the back end as it was. The last trainer must have been destroyed.
  virtual std::unique_ptr<Trainer> MakeTrainer(const TrainerState& /*state*/,
                                               const TrainerOptions& /*options*/) {
    throw Error(ErrorKind::kInvalidArgument, "no memory was reserved for training");
  }
};

// Why no GPU can be used, or nothing when one can.
std::optional<std::string> WhyNoCuda();

// Lowers the program for the chosen device. A shape that it cannot run throws and names the rule.
std::unique_ptr<Backend> MakeBackend(const Program& program, const BackendOptions& options);

}  // namespace nibble
