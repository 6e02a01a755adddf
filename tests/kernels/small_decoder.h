// A small decoder with seeded weights and adapters, and the oracle that the CPU back end must meet.
#pragma once

#include <map>
#include <numeric>
#include <utility>

#include "engine/model/adapter.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/linear.h"
#include "kernels/reference/sampling.h"
#include "tests/support/decoder.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::test {

using Tokens = std::vector<int32_t>;

// Runs a program on one whole sequence, an operation at a time, with the oracles.
class Interpreter {
 public:
  Interpreter(const Program& program, const Tokens& tokens, const Adapter& adapter = {},
              const Tokens& labels = {})
      : program_(program),
        tokens_(tokens),
        adapter_(adapter),
        labels_(labels.empty() ? tokens : labels) {
    for (; op_ < std::ssize(program.ops); ++op_) std::visit(*this, program.ops[op_]);
  }

  // At each position, the log-probability of its label or, without labels, of its own token.
  const std::vector<float>& scores() const { return scores_; }

  void operator()(const EmbedOp& op) {
    values_[op.out].clear();
    for (const int32_t token : tokens_) {
      for (const float x : reference::WeightRow(*op.table, token)) values_[op.out].push_back(x);
    }
  }
  void operator()(const NormOp& op) {
    values_[op.out] = reference::RmsNorm(values_[op.in], op.gain, op.epsilon);
  }
  void operator()(const LinearOp& op) {
    values_[op.out] = reference::Linear(*op.weights, values_[op.in], op.bias);
    for (size_t i = 0; i < adapter_.pairs.size(); ++i) {
      for (const LoraSite::Part& part : sites_[i].parts) {
        if (part.op == op_) AddLowRank(op, adapter_.pairs[i], part.first_row);
      }
    }
  }
  void operator()(const RotaryOp& op) {
    for (const ValueId id : {op.queries, op.keys}) {
      const size_t width = program_.value_widths[id];
      for (int i = 0; i < std::ssize(tokens_); ++i) {
        float* row = &values_[id][i * width];
        const std::vector<float>& frequencies = program_.rotary_tables[op.table].frequencies;
        std::copy_n(reference::Rotary({row, width}, i, frequencies).begin(), width, row);
      }
    }
  }
  void operator()(const AttentionOp& op) {
    values_[op.out] =
        reference::Attention(op.shape, values_[op.queries], values_[op.keys], values_[op.values]);
  }
  void operator()(const GatedActivationOp& op) {
    values_[op.out] = reference::GatedActivation(op.activation, values_[op.gate], values_[op.up]);
  }
  void operator()(const AddOp& op) {
    for (size_t i = 0; i < values_[op.sum].size(); ++i) values_[op.sum][i] += values_[op.addend][i];
  }
  void operator()(const LogitsOp& op) {
    const std::vector<float> logits = reference::Linear(*op.head, values_[op.in]);
    for (size_t i = 0; i < tokens_.size(); ++i) {
      const std::span<const float> row(&logits[i * op.head->rows()], program_.vocab_size);
      scores_.push_back(labels_[i] < 0 ? 0 : reference::LogProbabilities(row)[labels_[i]]);
    }
  }

 private:
  void AddLowRank(const LinearOp& op, const LoraPair& pair, size_t first_row) {
    const size_t rows = op.weights->rows();
    const size_t cols = op.weights->cols();
    for (size_t token = 0; token < tokens_.size(); ++token) {
      for (int r = 0; r < pair.rank; ++r) {
        const float* a = &adapter_.values[pair.a + r * cols];
        const double hidden = std::inner_product(a, a + cols, &values_[op.in][token * cols], 0.0);
        for (size_t row = 0; row < rows; ++row) {
          const float b = adapter_.values[pair.b + (first_row + row) * pair.rank + r];
          values_[op.out][token * rows + row] += pair.scale * b * hidden;
        }
      }
    }
  }

  const Program& program_;
  const Tokens& tokens_;
  const Adapter& adapter_;
  const Tokens& labels_;
  const std::vector<LoraSite> sites_ = LoraSites(program_);
  int op_ = 0;
  std::map<ValueId, std::vector<float>> values_;
  std::vector<float> scores_;
};

constexpr int kVocabulary = 75;

// Its second layer has a window, and its head has rows beyond the vocabulary. If it is `fused`, the
// linears that read one value are one site.
inline Program SmallDecoder(const WeightFormat& format, bool fused = false) {
  Program program =
      RandomDecoder({2, 64, 96, kVocabulary + 4, {4, 2, 32, 0.3F}, format, format, true, true});
  program.vocab_size = kVocabulary;
  program.cache_windows.push_back(9);
  for (size_t i = program.ops.size() / 2; i < program.ops.size(); ++i) {
    if (auto* attention = std::get_if<AttentionOp>(&program.ops[i])) {
      attention->shape.window = 9;
      attention->cache_group = 1;
    }
  }
  for (size_t i = 1; fused && i < program.ops.size(); ++i) {
    const auto* last = std::get_if<LinearOp>(&program.ops[i - 1]);
    auto* linear = std::get_if<LinearOp>(&program.ops[i]);
    if (last != nullptr && linear != nullptr) linear->site = last->site;
  }
  return program;
}

inline Tokens RandomTokens(int count) {
  Random random(count);
  Tokens tokens(count);
  for (int32_t& token : tokens) token = random.Int(0, kVocabulary);
  return tokens;
}

// Linears get one of `num_orders` orders, of which the third is none.
inline void StoreInActOrder(Program& program, int num_orders) {
  Random random(num_orders);
  const auto shuffle = [&](Weights& weights) {
    const auto shuffled = std::make_shared<RandomWeights>(weights->rows(), weights->cols(),
                                                          weights->format(), random.Bits());
    if (const int order = random.Int(0, num_orders); order < 2) shuffled->ShuffleInputs(order);
    weights = shuffled;
  };
  for (Op& op : program.ops) {
    if (auto* linear = std::get_if<LinearOp>(&op)) shuffle(linear->weights);
    if (auto* logits = std::get_if<LogitsOp>(&op)) shuffle(logits->head);
  }
}

// The sites take the ranks in turn.
inline Adapter RandomAdapter(const Program& program, const std::vector<int>& ranks) {
  const std::vector<LoraSite> sites = LoraSites(program);
  std::vector<LoraPair> pairs(sites.size());
  for (size_t i = 0; i < sites.size(); ++i) {
    pairs[i] = {.rank = ranks[i % ranks.size()], .scale = i % 2 == 0 ? 0.5F : 1.5F};
  }
  Adapter adapter = LayOutAdapter(sites, std::move(pairs));
  adapter.values = Random(ranks[0]).Normals(adapter.values.size(), 0.1F);
  return adapter;
}

}  // namespace nibble::test
