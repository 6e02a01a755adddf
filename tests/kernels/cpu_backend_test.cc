#include "engine/backend/cpu/cpu_backend.h"

#include <gtest/gtest.h>

#include <utility>

#include "engine/backend/cpu/lowering.h"
#include "engine/base/error.h"
#include "tests/kernels/small_decoder.h"
#include "tests/support/compare.h"
#include "tests/support/decoder.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::test {
namespace {

// Gives the same scores through a back end, in random chunks and batches over shuffled pages.
class Scorer {
 public:
  Scorer(const Program& program, const BackendOptions& options, uint64_t seed)
      : backend_(MakeCpuBackend(program, options)), random_(seed) {
    for (size_t i = 0; i < program.cache_windows.size(); ++i) {
      pages_.push_back(random_.Permutation(backend_->info().num_pages));
    }
  }

  // Sequence i gets slot slots[i].
  void UseAdapters(const std::vector<Adapter>& adapters, std::vector<int32_t> slots) {
    for (int i = 0; i < std::ssize(adapters); ++i) backend_->LoadAdapter(i, adapters[i]);
    slots_ = std::move(slots);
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
    if (!slots_.empty()) plan.adapters.push_back(slots_[sequence]);
    for (size_t group = 0; group < pages_.size(); ++group) {
      const int32_t* own = &pages_[group][sequence * info.max_context / info.page_size];
      plan.page_tables[group].insert(plan.page_tables[group].end(), own,
                                     own + cpu::DivideUp(num_keys, info.page_size));
    }
  }

  std::unique_ptr<Backend> backend_;
  Random random_;
  std::vector<Tokens> pages_;
  std::vector<int32_t> slots_;
};

BackendOptions OptionsWith(int threads) {
  return {.threads = threads, .max_context = 320, .max_sequences = 320, .kv_cache_tokens = 960};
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
      StoreInActOrder(program, num_orders);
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

BackendOptions AdapterOptions(int threads) {
  BackendOptions options = OptionsWith(threads);
  options.max_adapters = 2;
  options.max_adapter_rank = 19;
  return options;
}

TEST(CpuBackend, MatchesTheOraclesWithAdaptersAndTheBaseInOneBatch) {
  const std::vector<Tokens> sequences = {RandomTokens(21), RandomTokens(19), RandomTokens(20)};
  for (const WeightFormat& format : {WeightFormat{}, {4, 32, true}}) {
    for (const bool fused : {false, true}) {
      Program program = SmallDecoder(format, fused);
      if (!fused) StoreInActOrder(program, 3);
      const std::vector<Adapter> adapters = {RandomAdapter(program, {19, 0, 4}),
                                             RandomAdapter(program, {1, 8})};
      Scorer scorer(program, AdapterOptions(2), 1);
      scorer.UseAdapters({adapters[1]}, {});  // To be replaced.
      scorer.UseAdapters(adapters, {1, kNoAdapter, 0});
      const std::vector<std::vector<float>> got = scorer.Run(sequences, 12, 5);
      const Adapter used[] = {adapters[1], {}, adapters[0]};
      for (size_t i = 0; i < sequences.size(); ++i) {
        const std::vector<float> want = Interpreter(program, sequences[i], used[i]).scores();
        EXPECT_TRUE(AllClose(got[i], std::span(want).subspan(5), format.quantized() ? 1e-2 : 5e-4))
            << FormatName(format) << ", fused " << fused << ", sequence " << i;
      }
    }
  }
}

TEST(CpuBackend, ARowGetsTheSameBitsWhateverAdaptersOthersUse) {
  const std::vector<Tokens> sequences = {RandomTokens(130), RandomTokens(33), RandomTokens(120)};
  const Program program = SmallDecoder({4, 32, true});
  const std::vector<Adapter> adapters = {RandomAdapter(program, {8}), RandomAdapter(program, {5})};
  for (const int32_t slot : {kNoAdapter, 0, 1}) {
    Scorer alone(program, slot == kNoAdapter ? OptionsWith(1) : AdapterOptions(1), 0);
    if (slot != kNoAdapter) alone.UseAdapters(adapters, {slot});
    Scorer together(program, AdapterOptions(3), 1);
    together.UseAdapters(adapters, {0, 1, slot});
    EXPECT_TRUE(SameBits(together.Run(sequences, 100)[2], alone.Run({sequences[2]}, 1)[0])) << slot;
  }
}

TEST(CpuBackend, RefusesAnAdapterThatItMadeNoRoomFor) {
  const Program program = SmallDecoder({});
  const auto backend = MakeCpuBackend(program, AdapterOptions(1));
  EXPECT_THROW(backend->LoadAdapter(2, RandomAdapter(program, {1})), Error);
  EXPECT_THROW(backend->LoadAdapter(0, RandomAdapter(program, {20})), Error);
  EXPECT_THROW(backend->LoadAdapter(0, RandomAdapter(SmallDecoder({}, true), {1})), Error);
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
