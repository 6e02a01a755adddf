#include "engine/quantize/calibration.h"

#include <numeric>
#include <utility>

#include "engine/quantize/panel.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/linear.h"
#include "kernels/cpu/packed_weights.h"
#include "kernels/cpu/rotary.h"

namespace nibble::quantize {
namespace {

// Runs single operations on one window. Unlike a back end it fuses none, and keeps no cache.
class WindowRunner {
 public:
  WindowRunner(const cpu::Context& context, const Program& program,
               const cpu::PackedWeights& weights)
      : context_(context),
        kernels_(context.kernels),
        program_(program),
        weights_(weights),
        values_(program.value_widths.size()) {}

  void Start(const TokenWindow& tokens) {
    tokens_ = tokens;
    for (std::vector<float>& value : values_) value.clear();
  }

  std::vector<float>& value(ValueId id) { return values_[id]; }

  void operator()(const EmbedOp& op) {
    const Rows out = Out(op.out);
    ForEachRow([&](int row) {
      const std::vector<float> entry = ReadPlainRows(*op.table, tokens_[row], tokens_[row] + 1);
      kernels_.scale(entry.data(), op.scale, out.width, out[row]);
    });
  }

  void operator()(const NormOp& op) {
    const Rows in = In(op.in);
    const Rows out = Out(op.out);
    const auto run = static_cast<int>(op.gain.size());
    ForEachRow([&](int row) {
      for (int col = 0; col < in.width; col += run) {
        kernels_.rms_norm(in[row] + col, op.gain.data(), op.epsilon, run, out[row] + col);
      }
    });
  }

  void operator()(const LinearOp& op) {
    const Rows in = In(op.in);
    const int row_blocks = in.width / cpu::kBlockCols;
    blocks_.resize(tokens_.size() * row_blocks);
    ForEachRow([&](int row) {
      kernels_.quantize(in[row], row_blocks, &blocks_[static_cast<size_t>(row) * row_blocks]);
    });
    const cpu::Projection projection = {
        .affine = {&weights_.Of(*op.weights), op.bias.empty() ? nullptr : op.bias.data()},
        .out = Out(op.out).data};
    cpu::Linear(context_, {&projection, 1}, {in.data, blocks_.data(), num_rows()});
  }

  void operator()(const RotaryOp& op) {
    const RotaryTable& table = program_.rotary_tables[op.table];
    const auto turned = static_cast<int>(2 * table.frequencies.size());
    const Rows both[] = {In(op.queries), In(op.keys)};
    ForEachRow([&](int row) {
      float turns[cpu::kMaxHeadDim];
      cpu::ComputeTurns(table.frequencies, table.amplitude, row, turns);
      for (const Rows& heads : both) {
        for (int col = 0; col < heads.width; col += table.HeadDim()) {
          kernels_.rotate(turns, turned, heads[row] + col);
        }
      }
    });
  }

  void operator()(const AttentionOp& op) {
    std::vector<int32_t> pages(cpu::DivideUp(num_rows(), cpu::kPageSize));
    std::iota(pages.begin(), pages.end(), 0);
    const auto memory = cpu::MapArray<uint16_t>(pages.size() * cpu::PageElements(op.shape));
    const cpu::LayerCache cache = {memory.get(), cpu::PageElements(op.shape)};
    const Rows keys = In(op.keys);
    const Rows values = In(op.values);
    ForEachRow([&](int row) {
      cpu::AppendToCache(kernels_, op.shape, cache, pages.data(), row, keys[row], values[row]);
    });
    const AttentionChunk chunk = {.num_rows = num_rows(), .num_keys = num_rows()};
    cpu::PagedAttention(context_, num_rows() * op.shape.num_heads)
        .Run({.shape = op.shape,
              .cache = cache,
              .chunks = {&chunk, 1},
              .page_tables = pages.data(),
              .queries = In(op.queries).data,
              .out = Out(op.out).data});
  }

  void operator()(const GatedActivationOp& op) {
    const Rows gate = In(op.gate);
    const Rows up = In(op.up);
    const Rows out = Out(op.out);
    ForEachRow([&](int row) {
      kernels_.gated_activation(op.activation, gate[row], up[row], out.width, out[row]);
    });
  }

  void operator()(const AddOp& op) {
    const Rows sum = In(op.sum);
    const Rows addend = In(op.addend);
    ForEachRow([&](int row) { kernels_.add(sum[row], addend[row], sum.width, sum[row]); });
  }

  void operator()(const LogitsOp& /*op*/) {
    throw Error(ErrorKind::kInternal, "calibration ends before the head");
  }

 private:
  struct Rows {
    float* operator[](int row) const { return data + static_cast<size_t>(row) * width; }

    float* data;
    int width;
  };

  int num_rows() const { return static_cast<int>(tokens_.size()); }

  Rows In(ValueId id) {
    if (values_[id].empty()) {
      throw Error(ErrorKind::kInternal, "the program reads a value that calibration did not keep");
    }
    return {values_[id].data(), program_.value_widths[id]};
  }

  Rows Out(ValueId id) {
    values_[id].resize(tokens_.size() * program_.value_widths[id]);
    return In(id);
  }

  template <typename Body>
  void ForEachRow(const Body& body) {
    context_.pool.ForEach(num_rows(), [&](int row, int /*thread*/) { body(row); });
  }

  const cpu::Context context_;
  const cpu::KernelTable& kernels_;
  const Program& program_;
  const cpu::PackedWeights& weights_;
  std::span<const int32_t> tokens_;
  std::vector<std::vector<float>> values_;  // By ValueId; empty until written.
  std::vector<cpu::ActivationBlock> blocks_;
};

}  // namespace

CalibrationRun::CalibrationRun(const Workers& workers, const Program& program,
                               std::span<const TokenWindow> windows)
    : workers_(workers),
      program_(program),
      windows_(windows),
      residual_(std::get<EmbedOp>(program.ops.front()).out),
      wanted_(residual_),
      kept_(windows.size()) {}

std::vector<std::span<const float>> CalibrationRun::Advance(std::span<const Op> ops,
                                                            ValueId wanted) {
  std::vector<const WeightSource*> matrices;
  for (const Op& op : ops) {
    if (const auto* linear = std::get_if<LinearOp>(&op)) matrices.push_back(linear->weights.get());
  }
  const cpu::PackedWeights weights(workers_.context.pool, matrices);
  WindowRunner runner(workers_.context, program_, weights);
  std::vector<std::span<const float>> samples;
  for (size_t i = 0; i < windows_.size(); ++i) {
    workers_.ThrowIfStopped();
    runner.Start(windows_[i]);
    runner.value(wanted_) = kept_[i].wanted;
    runner.value(residual_) = kept_[i].residual;
    for (const Op& op : ops) std::visit(runner, op);
    kept_[i].residual = runner.value(residual_);
    kept_[i].wanted = runner.value(wanted);
    samples.emplace_back(kept_[i].wanted);
  }
  wanted_ = wanted;
  return samples;
}

}  // namespace nibble::quantize
