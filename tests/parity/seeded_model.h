// A seeded model loaded for one target, with what transformers made of it.
#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "tests/parity/harness.h"
#include "tests/parity/seeded_checkpoint.h"

namespace nibble::parity {

// By what the arithmetic rounds its activations to: fp16, or else bf16 or int8. In transformers
// itself, rounding around each linear layer alone costs these models a mean of up to 0.003 in fp16
// and 0.022 in bf16.
constexpr Distance kFineLimit{0.008, 0.05};
constexpr Distance kCoarseLimit{0.06, 0.4};

struct SeededCase {
  std::string model;
  std::string quantization;

  std::string path() const { return "tests/parity/expected/seeded/" + model + ".json"; }
  bool quantized() const { return quantization != "none" || model.find("packed") != model.npos; }
};

inline void PrintTo(const SeededCase& seeded, std::ostream* out) {
  *out << seeded.model << "_" << seeded.quantization;
}

// Reads text[0, begin) and generates text[begin, end): the biases rank those tokens in order, and
// the penalty removes each once it is out. Log-probabilities are still the raw model's.
inline Request SteeredRequest(const std::vector<int32_t>& text, int begin, int end) {
  Request request{.prompt = {text.begin(), text.begin() + begin},
                  .max_tokens = end - begin,
                  .sampling = {.presence_penalty = 1e6},
                  .num_top_logprobs = 0};
  for (int i = begin; i < end; ++i) request.sampling.logit_bias[text[i]] = 100 * (end - i);
  return request;
}

class SeededModel {
 public:
  SeededModel(const Target& target, const SeededCase& seeded, const std::string& changes = "{}")
      : reference(ReadReference(seeded.path(), seeded.quantization)), options(target.options) {
    const auto path = WriteSeededCheckpoint(seeded.path(), folder_, changes);
    options.threads = 1;
    options.max_context = 384;
    options.max_sequences = 4;
    options.max_step_tokens = 384;
    options.kv_cache_tokens = 2048;
    program = LoadModel(path, reference.quantization, options.max_context).program;
    const bool coarse = target.is_cpu() ? seeded.quantized() : options.dtype == DType::kBF16;
    limit = coarse ? kCoarseLimit : kFineLimit;
  }

  const Reference reference;
  Program program;
  BackendOptions options;
  Distance limit;

 private:
  TemporaryFolder folder_;
};

}  // namespace nibble::parity
