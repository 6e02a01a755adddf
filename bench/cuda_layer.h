// Layers of Llama-3.1-8B's shape on the device, for timing their linears as a decoder chains them.
#pragma once

#include <array>
#include <numeric>

#include "bench/cuda_timing.h"
#include "tests/cuda/operands.h"
#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::cuda {

class BenchLayers {
 public:
  static constexpr int kLinears = 4;
  static constexpr int kMaxRows = 2048;
  // Together nine times the size of L2, so the weights are always cold.
  static constexpr int kCopies = 4;

  BenchLayers(const Queue& queue, const WeightFormat& format) : queue_(queue) {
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

  // One layer's time.
  double Microseconds(int rows) const {
    return MedianMicroseconds(queue_.stream, 2 * kCopies, [&](int call) {
      for (LinearParams linear : layers_[call % kCopies]) {
        linear.num_rows = rows;
        Linear(queue_, linear);
      }
    });
  }

 private:
  static constexpr int kHidden = 4096;
  static constexpr int kMlp = 14336;

  // Each linear reads fixed random activations and writes elsewhere, so that values stay ordinary
  // however often a graph is replayed. The kernels still wait for each other.
  void Connect() {
    test::Random random(9);
    const Activations hidden = device_.Lay(random.Normals(size_t{kMaxRows} * kHidden), kHidden);
    const Activations wide = device_.Lay(random.Normals(size_t{kMaxRows} * kMlp), kMlp);
    const auto* square_sums =
        device_.Copy(std::vector<SquareSum>(kMaxRows, kHidden / kSquareSumUnit));
    const ResidualOutput residual = {
        device_.Filled<float>(size_t{kMaxRows} * kHidden),
        {device_.Copy(random.Normals(kHidden)), device_.Poisoned(kMaxRows, kHidden),
         device_.Filled<SquareSum>(kMaxRows)}};
    const GatedOutput gated = {device_.Poisoned(kMaxRows, kMlp)};
    std::vector<int32_t> slots(kMaxRows);
    std::iota(slots.begin(), slots.end(), 0);
    AttentionInput heads = {
        device_.Filled<uint16_t>(size_t{kMaxRows} * kHidden),
        32,
        {nullptr, 8, 128},
        device_.Copy(slots),
        reinterpret_cast<float2*>(device_.Copy(random.Normals(kMaxRows * 128)))};
    const LinearWorkspace workspace = device_.Workspace();
    for (auto& layer : layers_) {
      heads.cache.data =
          device_.Filled<uint16_t>(heads.cache.PageElements() * kMaxRows / kPageSize);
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
};

}  // namespace nibble::cuda
