#include "engine/backend/cpu/cpu_backend.h"

#include <gtest/gtest.h>

#include <map>
#include <utility>

#include "engine/backend/cpu/lowering.h"
#include "engine/base/error.h"
#include "kernels/reference/attention.h"
#include "kernels/reference/elementwise.h"
#include "kernels/reference/linear.h"
#include "kernels/reference/sampling.h"
#include "tests/support/compare.h"
#include "tests/support/decoder.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::test {
namespace {

using Tokens = std::vector<int32_t>;

// Runs a program on one whole sequence, an operation at a time, with the oracles.
class Interpreter {
 public:
  Interpreter(const Program& program, const Tokens& tokens) : program_(program), tokens_(tokens) {
    for (const Op& any : program.ops) std::visit(*this, any);
  }

  // At each position, the log-probability of that position's own token.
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
      scores_.push_back(reference::LogProbabilities(row)[tokens_[i]]);
    }
  }

 private:
  const Program& program_;
  const Tokens& tokens_;
  std::map<ValueId, std::vector<float>> values_;
  std::vector<float> scores_;
};

// Gives the same scores through a back end, in random chunks and batches over shuffled pages.
class Scorer {
 public:
  Scorer(const Program& program, const BackendOptions& options, uint64_t seed)
      : backend_(MakeCpuBackend(program, options)), random_(seed) {
    for (size_t i = 0; i < program.cache_windows.size(); ++i) {
      pages_.push_back(random_.Permutation(backend_->info().num_pages));
    }
  }

  // Positions before `first_scored` ask for no logits.
  std::vector<std::vector<float>> Run(const std::vector<Tokens>& sequences, int max_chunk,
                                      int first_scored = 0) {
    std::vector<std::vector<float>> scores(sequences.size());
    std::vector<int> done(sequences.size());
    while (true) {
      StepPlan plan = {.page_tables = std::vector<Tokens>(pages_.size())};
      SamplePlan samples;
      std::vector<size_t> owners;
      for (size_t s = 0; s < sequences.size(); ++s) {
        const int end = std::min<int>(done[s] + random_.Int(1, max_chunk + 1), sequences[s].size());
        if (end > done[s]) AddChunk(s, end - done[s], end, plan);
        for (int& i = done[s]; i < end; ++i) {
          plan.tokens.push_back(sequences[s][i]);
          if (i < first_scored) continue;
          plan.logit_rows.push_back(static_cast<int32_t>(plan.tokens.size()) - 1);
          samples.rows.push_back({.forced_token = sequences[s][i], .num_top_logprobs = 0});
          owners.push_back(s);
        }
      }
      if (plan.tokens.empty()) return scores;
      backend_->Forward(plan);
      backend_->Sample(samples);
      size_t row = 0;
      for (const SampleResult& result : backend_->Collect()) {
        scores[owners[row++]].push_back(result.chosen.logprob);
      }
    }
  }

 private:
  void AddChunk(size_t sequence, int num_rows, int num_keys, StepPlan& plan) const {
    const BackendInfo& info = backend_->info();
    plan.chunks.push_back({static_cast<int32_t>(plan.tokens.size()), num_rows, num_keys,
                           static_cast<int32_t>(plan.page_tables[0].size())});
    for (size_t group = 0; group < pages_.size(); ++group) {
      const int32_t* own = &pages_[group][sequence * info.max_context / info.page_size];
      plan.page_tables[group].insert(plan.page_tables[group].end(), own,
                                     own + cpu::DivideUp(num_keys, info.page_size));
    }
  }

  std::unique_ptr<Backend> backend_;
  Random random_;
  std::vector<Tokens> pages_;
};

constexpr int kVocabulary = 75;

BackendOptions OptionsWith(int threads) {
  return {.threads = threads, .max_context = 320, .max_sequences = 320, .kv_cache_tokens = 960};
}

// Its second layer has a window, and its head has rows beyond the vocabulary.
Program SmallDecoder(const WeightFormat& format) {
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
  return program;
}

Tokens RandomTokens(int count) {
  Random random(count);
  Tokens tokens(count);
  for (int32_t& token : tokens) token = random.Int(0, kVocabulary);
  return tokens;
}

// What remains is the fp16 cache and, with quantized weights, the int8 activations.
TEST(CpuBackend, MatchesTheOracles) {
  const Tokens tokens = RandomTokens(40);
  for (const WeightFormat& format : {WeightFormat{}, {4, 32, true}, {8, 32, false}}) {
    const Program program = SmallDecoder(format);
    const std::vector<float> want = Interpreter(program, tokens).scores();
    for (const cpu::KernelTable* kernels : cpu::SupportedKernels()) {
      BackendOptions options = OptionsWith(2);
      options.cpu_kernels = kernels->name;
      EXPECT_TRUE(AllClose(Scorer(program, options, 1).Run({tokens}, 20)[0], want,
                           format.quantized() ? 1e-2 : 5e-4))
          << FormatName(format) << ", " << kernels->name;
    }
  }
}

// Linears of one input share an order, as GPTQ's do, or have different orders, or none.
TEST(CpuBackend, MatchesTheOraclesInActOrder) {
  const Tokens tokens = RandomTokens(20);
  for (const WeightFormat& format : {WeightFormat{}, {4, 32, true}}) {
    for (const int num_orders : {1, 3}) {
      Program program = SmallDecoder(format);
      Random random(num_orders);
      const auto shuffle = [&](Weights& weights) {
        const auto shuffled = std::make_shared<RandomWeights>(weights->rows(), weights->cols(),
                                                              format, random.Bits());
        if (const int order = random.Int(0, num_orders); order < 2) shuffled->ShuffleInputs(order);
        weights = shuffled;
      };
      for (Op& op : program.ops) {
        if (auto* linear = std::get_if<LinearOp>(&op)) shuffle(linear->weights);
        if (auto* logits = std::get_if<LogitsOp>(&op)) shuffle(logits->head);
      }
      EXPECT_TRUE(AllClose(Scorer(program, OptionsWith(2), 1).Run({tokens}, 12)[0],
                           Interpreter(program, tokens).scores(), format.quantized() ? 1e-2 : 5e-4))
          << FormatName(format) << ", " << num_orders << " orders";
    }
  }
}

TEST(CpuBackend, ARowGetsTheSameBitsWhateverElseRuns) {
  const std::vector<Tokens> sequences = {RandomTokens(300), RandomTokens(33), RandomTokens(270)};
  for (const WeightFormat& format : {WeightFormat{}, {4, 32, true}}) {
    const Program program = SmallDecoder(format);
    const std::vector<float> alone = Scorer(program, OptionsWith(1), 0).Run({sequences[0]}, 1)[0];
    for (const auto& [threads, max_chunk] : {std::pair{1, 100}, {2, 2}, {3, 17}, {4, 100}}) {
      const int skipped = threads % 2 * 150;
      const std::vector<float> together =
          Scorer(program, OptionsWith(threads), threads).Run(sequences, max_chunk, skipped)[0];
      EXPECT_TRUE(SameBits(together, std::span(alone).subspan(skipped))) << threads << " threads";
    }
  }
}

// With values that all have one width, any operation may read and write any of them, so these
// programs try every fusion with operands that alias or are needed again.
TEST(CpuBackend, RunsProgramsOfAnyOrder) {
  constexpr int kWidth = 32;
  constexpr int kNumValues = 4;
  const Tokens tokens = RandomTokens(7);
  Random random(1);
  const auto any = [&] { return random.Int(0, kNumValues); };
  const auto matrix = [&](int rows) {
    return std::make_shared<RandomWeights>(rows, kWidth, WeightFormat{}, random.Bits());
  };
  for (int trial = 0; trial < 100; ++trial) {
    Program program = {.value_widths = std::vector<int>(kNumValues, kWidth),
                       .cache_windows = {0},
                       .vocab_size = kVocabulary};
    std::vector<Op>& ops = program.ops;
    for (ValueId id = 0; id < kNumValues; ++id) ops.emplace_back(EmbedOp{matrix(kVocabulary), id});
    for (int block = 0; block < 4; ++block) {
      const ValueId in = any();
      ops.emplace_back(NormOp{any(), in, random.Normals(kWidth), 1e-5F});
      const ValueId first = (in + random.Int(1, kNumValues)) % kNumValues;
      ValueId last = (in + random.Int(1, kNumValues)) % kNumValues;
      for (const ValueId out : {first, last})
        ops.emplace_back(LinearOp{"", in, out, matrix(kWidth)});
      if (random.Int(0, 3) > 0) {
        const ValueId up = std::exchange(last, any());
        ops.emplace_back(GatedActivationOp{first, up, last, Activation::kGeluTanh});
      }
      if (random.Int(0, 3) > 0) ops.emplace_back(AddOp{any(), last});
    }
    ops.emplace_back(LogitsOp{any(), matrix(kVocabulary)});
    const std::vector<float> want = Interpreter(program, tokens).scores();
    ASSERT_TRUE(AllClose(Scorer(program, {.threads = 2, .max_context = 16, .max_sequences = 7}, 1)
                             .Run({tokens}, 7, 2)[0],
                         std::span(want).subspan(2), 1e-5))
        << "trial " << trial;
  }
}

TEST(CpuBackend, FusesALayerIntoFiveHeavyPasses) {
  const Program program = SmallDecoder({4, 32, true});
  cpu::ThreadPool pool(1);
  const cpu::PackedWeights weights(pool, cpu::WeightsInOrderOfUse(program));
  std::string kinds;
  for (const cpu::Stage& stage : cpu::Lower(program, weights)) {
    kinds += "rLAs"[stage.index()];
    if (const auto* linear = std::get_if<cpu::LinearStage>(&stage)) {
      kinds += std::to_string(linear->parts.size()) + (linear->parts[0].adds_to_out ? "+" : "");
    }
  }
  EXPECT_EQ(kinds,
            "rL3rArL1+rL1rL1+"
            "rL3rAsrL1+rL1rL1+"
            "rL1");
}

TEST(CpuBackend, APendingTokenIsTheOneLastSampled) {
  const auto backend = MakeCpuBackend(SmallDecoder({}), OptionsWith(1));
  const auto score = [&](int32_t token, int32_t next) {
    backend->Forward({{token}, {{0, 1, 1, 0}}, {{0}, {0}}, {0}});
    backend->Sample({{{.forced_token = next, .num_top_logprobs = 0}}});
    return backend->Collect()[0].chosen.logprob;
  };
  const float want = score(5, 6);
  EXPECT_NE(score(PendingToken(0), 5), want);
  EXPECT_EQ(score(PendingToken(0), 6), want);
}

TEST(CpuBackend, RefusesAHeadSizeThatItCannotRun) {
  const Program program = RandomDecoder({1, 32, 32, kVocabulary, {1, 1, 80}});
  EXPECT_THROW(MakeCpuBackend(program, OptionsWith(1)), Error);
}

}  // namespace
}  // namespace nibble::test
