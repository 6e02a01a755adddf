// Chooses a linear kernel's tiling. Pure arithmetic, so it is tested without a GPU.
#include <limits>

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

// As many stages as `kilobytes` hold and the block has work for.
LinearTiling WithStages(LinearTiling tiling, const PackedMatrix& weights, int kilobytes) {
  const int fitting = kilobytes * 1024 / StageBytes(weights.layout, tiling.tokens, tiling.tiles);
  const int needed = CeilDiv(weights.BlocksPerTile(), tiling.splits);
  tiling.stages = std::clamp(std::min(fitting, needed), 2, kMaxHopperStages);
  return tiling;
}

// The most splits that keep within `max_blocks` and leave each block `min_length` blocks of
// weights.
int SplitsWithin(int max_blocks, const PackedMatrix& weights, int min_length) {
  return std::clamp(std::min(max_blocks / weights.NumTiles(), weights.BlocksPerTile() / min_length),
                    1, kMaxHopperSplits);
}

// With few rows, a kernel's blocks take whatever room the previous kernel leaves, so their size
// decides both how much they load ahead and how evenly they spread over the SMs. That is worth a
// sixth of the time and follows no simple law. The sizes below are the best of sweeps over a whole
// layer on an H100.
LinearTiling ChooseUpTo8Rows(int num_sms, const PackedMatrix& weights, int num_rows) {
  const bool narrow = weights.layout.bits == 4;
  LinearTiling tiling = {num_rows, 1, SplitsWithin((narrow ? 4 : 3) * num_sms, weights, 6)};
  tiling = WithStages(tiling, weights, tiling.splits == 1 ? 53 : (narrow ? 33 : 44));
  tiling.stages = std::min(tiling.stages, 10);
  tiling.ahead = tiling.splits == 1 ? 4 : 0;
  return tiling;
}

// The layers of Llama 3 8B and Mistral 7B at 16 tokens. Together they are 1.5% faster than by the
// rule, though none is alone.
struct TunedTiling {
  int rows;
  int cols;
  LinearTiling tiling;
};
constexpr int kTunedSms = 132;
constexpr TunedTiling kTunedTilings[] = {{6144, 4096, {16, 1, 4, 3, 0}},
                                         {4096, 4096, {16, 2, 5, 4, 3}},
                                         {4096, 14336, {16, 1, 7, 4, 0}}};

LinearTiling ChooseFewRows(int num_sms, const PackedMatrix& weights, int num_rows) {
  if (num_rows <= 8) return ChooseUpTo8Rows(num_sms, weights, num_rows);
  if (num_rows <= 16 && num_sms == kTunedSms && weights.layout.scaling == Scaling::kWide) {
    for (const TunedTiling& tuned : kTunedTilings) {
      if (tuned.rows == weights.rows && tuned.cols == weights.cols) return tuned.tiling;
    }
  }
  LinearTiling tiling = num_rows <= 16
                            ? LinearTiling{16, 1, SplitsWithin(3 * num_sms, weights, 6), 4}
                            : LinearTiling{32, 2, SplitsWithin(3 * num_sms, weights, 4), 4};
  if (tiling.splits == 1 && num_rows > 16) tiling.stages = 3;
  const int rest = CeilDiv(weights.BlocksPerTile(), tiling.splits) - tiling.stages;
  tiling.ahead = tiling.splits == 1 || rest <= 3 ? 3 : 0;
  return tiling;
}

// Two blocks to an SM. Clusters cannot use the few SMs that are left over in each GPC.
LinearTiling ChooseSomeRows(int num_sms, const PackedMatrix& weights) {
  const int slots = 2 * (num_sms - 8);
  if (weights.NumTiles() <= slots)
    return WithStages({64, 1, SplitsWithin(slots, weights, 4)}, weights, 108);
  return WithStages({64, 2, 1}, weights, 108);
}

// In microseconds, fitted to an H100. More warpgroups hide more of each other's expanding.
double PredictTime(int num_sms, const PackedMatrix& weights, int num_rows,
                   const LinearTiling& tiling) {
  constexpr double kTokenTilesPerMicrosecond[] = {0, 280, 353, 375, 385};
  const int area = tiling.tokens * tiling.tiles;
  const int blocks =
      CeilDiv(weights.NumTiles(), tiling.tiles) * CeilDiv(num_rows, tiling.tokens) * tiling.splits;
  const int waves = CeilDiv(blocks, tiling.splits > 2 ? num_sms - 12 : num_sms);
  // Narrow runs of tokens expand each weight more often, which costs about 12 tokens' time.
  const double multiplying = CeilDiv(weights.BlocksPerTile(), tiling.splits) *
                             (area + (tiling.tokens == 64 ? 12 * tiling.tiles : 0)) /
                             kTokenTilesPerMicrosecond[tiling.tiles];
  // A wave also has to start and to write its outputs, and a cluster to meet.
  return waves * (multiplying + 4 + area / 100.0 + (tiling.splits > 1 ? 2 : 0));
}

// One block to an SM, of the shape that wastes least of the last wave.
LinearTiling ChooseManyRows(int num_sms, const PackedMatrix& weights, int num_rows) {
  LinearTiling best;
  double best_time = std::numeric_limits<double>::infinity();
  for (const int tokens : {64, 128, 256}) {
    if (!HasManyRowsKernel(weights.layout.bits, tokens)) continue;
    for (const int tiles : {1, 2, 4}) {
      if (tokens * tiles > 512 || (weights.layout.bits == 16 && tiles == 4)) continue;
      for (int splits = 1; splits <= std::min(4, weights.BlocksPerTile()); ++splits) {
        const double time = PredictTime(num_sms, weights, num_rows, {tokens, tiles, splits});
        if (time >= best_time) continue;
        best_time = time;
        best = {tokens, tiles, splits};
      }
    }
  }
  return WithStages(best, weights, 226);
}

LinearTiling ChooseHopper(int num_sms, const PackedMatrix& weights, int num_rows) {
  if (num_rows <= MaxFewRows(weights.layout)) return ChooseFewRows(num_sms, weights, num_rows);
  if (num_rows > 64) return ChooseManyRows(num_sms, weights, num_rows);
  return ChooseSomeRows(num_sms, weights);
}

}  // namespace

LinearTiling ChooseLinearTiling(Arch arch, int num_sms, const PackedMatrix& weights, int num_rows) {
  return arch == Arch::kHopper ? ChooseHopper(num_sms, weights, num_rows)
                               : ChoosePortable(num_sms, weights, num_rows);
}

void Linear(const Queue& queue, const LinearParams& params, const LinearTiling& tiling) {
  if (queue.arch == Arch::kPortable) return PortableLinear(queue, params, tiling);
  if (tiling.tokens <= kMaxFewRows) return FewRowsLinear(queue, params, tiling);
  ManyRowsLinear(queue, params, tiling);
}

}  // namespace nibble::cuda
