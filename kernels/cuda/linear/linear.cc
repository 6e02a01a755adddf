// Chooses a linear kernel's tiling. Pure arithmetic, so it is tested without a GPU.
#include "kernels/cuda/linear/kernels.h"

namespace nibble::cuda {
namespace {

constexpr int CeilDiv(int a, int b) { return (a + b - 1) / b; }

LinearTiling ChoosePortable(int num_sms, const PackedMatrix& weights, int num_rows) {
  const int tokens = num_rows <= 32 ? 16 : 64;
  const int blocks = CeilDiv(weights.NumTiles(), kPortableTiles) * CeilDiv(num_rows, tokens);
  // Enough splits for about three blocks an SM, each with at least two blocks of weights.
  const int wanted = std::min(3 * num_sms, LinearWorkspace::kMaxBlocks) / blocks;
  const int splits = std::clamp(std::min(wanted, weights.BlocksPerTile() / 2), 1, 8);
  return {tokens, kPortableTiles, splits, PortableStages(weights.layout, tokens)};
}

LinearTiling ChooseHopper(int num_sms, const PackedMatrix& weights, int num_rows) {
  int tokens = 8;
  while (!HopperHasTokens(weights.layout.bits, tokens) || tokens < std::min(num_rows, 128))
    tokens *= 2;
  const int row_runs = CeilDiv(num_rows, tokens);
  const int tiles =
      weights.NumTiles() * row_runs >= 3 * num_sms && weights.layout.bits < 16 ? 4 : 2;
  const int blocks = CeilDiv(weights.NumTiles(), tiles) * row_runs;
  const int splits = std::clamp(std::min(num_sms / blocks, weights.BlocksPerTile()), 1, 8);
  const int bytes = (tokens <= 32 ? 112 : 226) * 1024;
  const int stages =
      std::clamp(bytes / StageBytes(weights.layout, tokens, tiles), 2, kMaxHopperStages);
  return {tokens, tiles, splits, stages};
}

}  // namespace

LinearTiling ChooseLinearTiling(Arch arch, int num_sms, const PackedMatrix& weights, int num_rows) {
  return arch == Arch::kHopper ? ChooseHopper(num_sms, weights, num_rows)
                               : ChoosePortable(num_sms, weights, num_rows);
}

void Linear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  if (queue.arch == Arch::kHopper) return HopperLinear(queue, params, tiling);
  PortableLinear(queue, params, tiling);
}

}  // namespace nibble::cuda
