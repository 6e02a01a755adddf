// Sampling (see kernels/sampling.h) of one row at a time. Every filter comes down to a threshold,
// found by selection among a few candidates, so the vocabulary is never sorted.
#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/context.h"
#include "kernels/cpu/memory.h"
#include "kernels/sampling.h"

namespace nibble::cpu {

// Owns one thread's scratch space.
class Sampler {
 public:
  Sampler(const KernelTable& kernels, int vocab_size);

  // `adjustments` and `masks` are the whole step's.
  SampleResult Sample(const float* logits, const SampleRow& row,
                      std::span<const LogitAdjustment> adjustments,
                      std::span<const uint32_t> masks = {});

 private:
  struct Candidate {
    float logit;
    int32_t token;

    // The likelier comes first, and the lower id on a tie.
    bool operator<(const Candidate& other) const {
      return logit != other.logit ? logit > other.logit : token < other.token;
    }
  };

  const float* Adjust(const float* logits, std::span<const LogitAdjustment> adjustments);
  void Forbid(const uint32_t* mask);  // In adjusted_.
  int32_t Choose(const float* logits, float largest, const SampleRow& row);
  void Score(const float* logits, float largest, int num_top, SampleResult& result);

  // The `count` first candidates, of which the last is in its place.
  std::span<Candidate> Likeliest(const float* logits, int count);
  // Fills weights_ and running_sums_, which the next two read, and returns the total.
  double Weigh(const float* logits, const LogitWeighting& weighting);
  float SmallestLogitOfNucleus(const float* logits, double total, float top_p);
  int32_t TokenAt(double running_sum) const;

  const KernelTable& kernels_;
  int vocab_size_;
  MappedArray<float> adjusted_;
  MappedArray<float> weights_;
  MappedArray<Candidate> candidates_;
  std::vector<double> running_sums_;  // Up to the end of each stretch of the vocabulary.
};

}  // namespace nibble::cpu
