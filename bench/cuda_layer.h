// Layers of Llama-3.1-8B's shape on the device, for timing their linears as a decoder chains them.
#pragma once

#include <array>

#include "bench/cuda_timing.h"
#include "kernels/cuda/attention/attention.h"
#include "tests/cuda/operands.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::cuda {

class BenchLayers {
 public:
  static constexpr int kLinears = 4;
  static constexpr const char* kNames[kLinears] = {"qkv", "out", "gate_up", "down"};
  static constexpr int kMaxRows = 2048;
  // Together nine times the size of L2, so the weights are always cold.
  static constexpr int kCopies = 4;
  using Tilings = std::array<LinearTiling, kLinears>;

  BenchLayers(const Queue& queue, int group_size) : queue_(queue) {
    const WeightFormat format = {4, group_size, true, DType::kBF16};
    const int shapes[kLinears][2] = {
        {6144, kHidden}, {kHidden, kHidden}, {2 * kMlp, kHidden}, {kHidden, kMlp}};
    for (int i = 0; i < kLinears; ++i) {
      const PackedMatrix packed =
          device_.Pack(sources_.emplace_back(shapes[i][0], shapes[i][1], format, i));
      for (auto& layer : layers_) {
        layer[i].weights = packed;
        layer[i].weights.data = device_.Filled<uint8_t>(packed.Bytes());
        Check(cudaMemcpy(layer[i].weights.data, packed.data, packed.Bytes(),
                         cudaMemcpyDeviceToDevice),
              "a copy");
      }
    }
    Connect();
  }

  const WeightSource& source(int linear) const { return sources_[linear]; }
  const LinearParams& params(int linear) const { return layers_[0][linear]; }

  Tilings ChosenTilings(int rows) const {
    Tilings tilings;
    for (int i = 0; i < kLinears; ++i) {
      tilings[i] = ChooseLinearTiling(queue_.arch, queue_.num_sms, params(i).weights, rows);
    }
    return tilings;
  }

  // One layer's time. Attention, if asked for, decodes at 1,024 keys a row.
  double Microseconds(int rows, const Tilings& tilings, bool with_attention, int replays,
                      int only = -1) const {
    const int calls = rows <= 64 ? 2 * kCopies : (rows <= 512 ? kCopies : 2);
    return MedianMicroseconds(
        queue_.stream, calls,
        [&](int call) {
          for (int i = 0; i < kLinears; ++i) {
            if (only >= 0 && only != i) continue;
            LinearParams linear = layers_[call % kCopies][i];
            linear.num_rows = rows;
            Linear(queue_, linear, tilings[i]);
            if (i > 0 || !with_attention) continue;
            AttentionParams attention = attention_;
            attention.cache = linear.out.attention.cache.data;
            DecodeAttention(queue_, attention, chunks_, rows, attention_workspace_);
          }
        },
        replays);
  }

 private:
  static constexpr int kHidden = 4096;
  static constexpr int kMlp = 14336;
  static constexpr int kSequences = 64;
  static constexpr int kPagesEach = 16;

  // Each linear reads fixed random activations and writes elsewhere, so that values stay ordinary
  // however often a graph is replayed. The kernels still wait for each other.
  void Connect() {
    test::Random random(9);
    const Activations hidden = device_.Lay(random.Normals(size_t{kMaxRows} * kHidden), kHidden);
    const Activations wide = device_.Lay(random.Normals(size_t{kMaxRows} * kMlp), kMlp);
    const auto* square_sums =
        device_.Copy(std::vector<SquareSum>(kMaxRows, SquareSum{kHidden} << 24));
    const ResidualOutput residual = {
        device_.Filled<float>(size_t{kMaxRows} * kHidden),
        {device_.Copy(random.Normals(kHidden)), device_.Poisoned(kMaxRows, kHidden),
         device_.Filled<SquareSum>(kMaxRows)}};
    const GatedOutput gated = {device_.Poisoned(kMaxRows, kMlp)};
    std::vector<AttentionChunk> chunks;
    const std::vector<int32_t> pages = random.Permutation(kSequences * kPagesEach);
    std::vector<int32_t> slots(kMaxRows);
    for (int row = 0; row < kMaxRows; ++row) {
      if (row < kSequences) chunks.push_back({row, 1, kPagesEach * kPageSize, row * kPagesEach});
      slots[row] =
          (pages[(row % kSequences + 1) * kPagesEach - 1] + 1) * kPageSize - 1 - row / kSequences;
    }
    AttentionInput heads = {
        device_.Filled<uint16_t>(size_t{kMaxRows} * kHidden),
        32,
        {nullptr, 8, 128},
        device_.Copy(slots),
        reinterpret_cast<float2*>(device_.Copy(random.Normals(kMaxRows * 128)))};
    attention_ = {{32, 8, 128, 0.088F},
                  DType::kBF16,
                  heads.queries,
                  nullptr,
                  device_.Copy(pages),
                  nullptr,
                  device_.Poisoned(kMaxRows, kHidden)};
    chunks_ = device_.Copy(chunks);
    attention_workspace_ = device_.Filled<uint8_t>(DecodeWorkspaceBytes(queue_));
    const LinearWorkspace workspace = device_.Workspace();
    for (auto& layer : layers_) {
      heads.cache.data = device_.Filled<uint16_t>(heads.cache.PageElements() * pages.size(), 0x3C);
      const LinearOutput outputs[kLinears] = {heads, residual, gated, residual};
      for (int i = 0; i < kLinears; ++i) {
        layer[i] = {layer[i].weights,
                    i == 3 ? wide : hidden,
                    0,
                    i % 2 == 0 ? square_sums : nullptr,
                    1e-5F,
                    nullptr,
                    outputs[i],
                    workspace};
      }
    }
  }

  Queue queue_;
  Operands device_{DType::kBF16};
  std::vector<test::RandomWeights> sources_;
  std::array<LinearParams, kLinears> layers_[kCopies];
  AttentionParams attention_;
  const AttentionChunk* chunks_ = nullptr;
  void* attention_workspace_ = nullptr;
};

}  // namespace nibble::cuda
