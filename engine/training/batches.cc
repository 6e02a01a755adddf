#include "engine/training/batches.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <utility>

namespace nibble::training {
namespace {

// The standard fixes this generator's output, but not what its distributions or shuffle make of it.
std::mt19937_64 SeededStream(uint64_t seed, uint32_t stream) {
  std::seed_seq words{static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32), stream};
  return std::mt19937_64(words);
}

void AppendSequence(const TrainingSequence& sequence, TrainingPass& pass) {
  pass.lengths.push_back(sequence.num_rows());
  for (int row = 0; row < sequence.num_rows(); ++row) {
    pass.tokens.push_back(sequence.tokens[row]);
    pass.labels.push_back(sequence.learned[row + 1] ? sequence.tokens[row + 1] : kIgnoredLabel);
  }
}

}  // namespace

Adapter InitialAdapter(std::span<const LoraSite> sites, const Hyperparameters& hyperparameters) {
  std::mt19937_64 random = SeededStream(hyperparameters.seed, 0);
  const int rank = hyperparameters.lora_rank;
  const auto scale = static_cast<float>(hyperparameters.lora_alpha / rank);
  Adapter adapter =
      LayOutAdapter(sites, std::vector<LoraPair>(sites.size(), {.rank = rank, .scale = scale}));
  for (size_t site = 0; site < sites.size(); ++site) {
    const double bound = 1 / std::sqrt(sites[site].cols);
    for (size_t i = adapter.pairs[site].a; i < adapter.pairs[site].b; ++i) {
      const double unit = static_cast<double>(random() >> 11) * 0x1p-53;  // A double's 53 bits.
      adapter.values[i] = static_cast<float>((2 * unit - 1) * bound);
    }
  }
  return adapter;
}

std::vector<int> EpochOrder(int num_examples, uint64_t seed, int epoch) {
  std::mt19937_64 random = SeededStream(seed, epoch + 1);
  std::vector<int> order(num_examples);
  std::iota(order.begin(), order.end(), 0);
  for (size_t left = order.size(); left > 1; --left) {
    std::swap(order[left - 1], order[random() % left]);
  }
  return order;
}

Batch MakeBatch(const Dataset& dataset, std::span<const int> examples, int max_rows) {
  Batch batch;
  std::vector<const TrainingSequence*> sequences;
  for (const int index : examples) {
    for (const TrainingSequence& sequence : dataset.examples[index]) {
      sequences.push_back(&sequence);
      batch.num_rows += sequence.num_rows();
      batch.num_labels += std::count(sequence.learned.begin(), sequence.learned.end(), true);
    }
  }
  // The longest first, each into the emptiest pass, gives few passes of even size.
  std::stable_sort(sequences.begin(), sequences.end(),
                   [](const auto* a, const auto* b) { return a->num_rows() > b->num_rows(); });
  batch.passes.resize((batch.num_rows + max_rows - 1) / max_rows);
  for (const TrainingSequence* sequence : sequences) {
    TrainingPass& emptiest = *std::min_element(
        batch.passes.begin(), batch.passes.end(),
        [](const auto& a, const auto& b) { return a.tokens.size() < b.tokens.size(); });
    const bool fits = std::ssize(emptiest.tokens) + sequence->num_rows() <= max_rows;
    AppendSequence(*sequence, fits ? emptiest : batch.passes.emplace_back());
  }
  return batch;
}

}  // namespace nibble::training
