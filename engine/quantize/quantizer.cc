#include "engine/quantize/quantizer.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string>

#include "engine/backend/cpu/host_limits.h"
#include "engine/backend/cpu/lowering.h"
#include "engine/checkpoint/staged_folder.h"
#include "engine/quantize/calibration.h"
#include "engine/quantize/checkpoint_writer.h"

namespace nibble {
namespace quantize {
namespace {

constexpr int kSmallestGroup = 32;  // The kernels' groups are multiples of it.

std::vector<const LinearOp*> LinearsOf(const Program& program) {
  std::vector<const LinearOp*> linears;
  for (const Op& op : program.ops) {
    if (const auto* linear = std::get_if<LinearOp>(&op)) linears.push_back(linear);
  }
  return linears;
}

std::string AdviseGroupSizes(const std::vector<const LinearOp*>& linears) {
  int common = 0;
  for (const LinearOp* linear : linears) common = std::gcd(common, linear->weights->cols());
  std::string sizes;
  for (int size = kSmallestGroup; size <= common; size += kSmallestGroup) {
    if (common % size == 0) sizes += (sizes.empty() ? "" : ", ") + std::to_string(size);
  }
  return sizes.empty() ? "no size fits this model, but `--quantization int4` can serve it"
                       : "the sizes that fit this model are " + sizes;
}

// Refuses now what would otherwise run out of memory later.
void CheckCalibrationFits(const Program& program, int64_t num_tokens) {
  const int64_t hidden = std::get<EmbedOp>(program.ops.front()).table->cols();
  int64_t widest = 0;
  for (const LinearOp* linear : LinearsOf(program)) {
    widest = std::max<int64_t>(widest, linear->weights->cols());
  }
  const int64_t needed =
      (num_tokens * (hidden + widest) + widest * widest) * int64_t{sizeof(float)};
  const int64_t available = cpu::AvailableMemoryBytes();
  if (num_tokens == 0 || needed <= available) return;
  throw Error(ErrorKind::kUnavailable, "calibrating on " + std::to_string(num_tokens) +
                                           " tokens needs " + std::to_string(needed >> 20) +
                                           " MiB of memory and " + std::to_string(available >> 20) +
                                           " MiB are available; lower --calibration-tokens");
}

// Walks the program, and rounds each linear layer when it comes to it.
class LayerWalk {
 public:
  LayerWalk(const Workers& workers, const Program& program, const WeightFormat& format,
            const std::vector<TokenWindow>& calibration)
      : workers_(workers), format_(format) {
    if (!calibration.empty()) run_.emplace(workers, program, calibration);
  }

  void Pass(const Op& op) {
    feedback_.reset();
    if (run_) pending_.push_back(op);
  }

  std::shared_ptr<const RoundedMatrix> Round(const LinearOp& op) try {
    // Neighbours that read one value, such as gate and up, share what it says.
    if (run_ && (!feedback_ || op.in != feedback_input_)) {
      feedback_ = ComputeFeedback(workers_, run_->Advance(pending_, op.in), op.weights->cols());
      feedback_input_ = op.in;
      pending_.clear();
    }
    auto rounded = RoundMatrix(workers_, *op.weights, format_, feedback_ ? &*feedback_ : nullptr);
    if (run_) pending_.emplace_back(LinearOp{op.site, op.in, op.out, rounded, op.bias});
    return rounded;
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kBadModel) throw;
    throw Error(error.kind(), "cannot quantize " + op.site + ": " + error.what());
  }

 private:
  const Workers& workers_;
  const WeightFormat format_;
  std::optional<CalibrationRun> run_;
  std::vector<Op> pending_;  // What the run has yet to go through.
  std::optional<Feedback> feedback_;
  ValueId feedback_input_ = 0;
};

void WriteLayers(const Workers& workers, const Program& program, const WeightFormat& format,
                 const QuantizeOptions& options, CheckpointWriter& writer) {
  const auto size_of = [](const LinearOp& op) {
    return int64_t{op.weights->rows()} * op.weights->cols();
  };
  int64_t total = 0;
  for (const LinearOp* linear : LinearsOf(program)) total += size_of(*linear);
  int64_t done = 0;
  LayerWalk walk(workers, program, format, options.calibration);
  for (const Op& op : program.ops) {
    const auto* linear = std::get_if<LinearOp>(&op);
    if (linear == nullptr) {
      walk.Pass(op);
      continue;
    }
    writer.Append(linear->site, *walk.Round(*linear));
    done += size_of(*linear);
    if (options.progress) options.progress(static_cast<double>(done) / static_cast<double>(total));
  }
}

}  // namespace
}  // namespace quantize

void CheckQuantizable(const Program& program, int group_size) {
  const std::vector<const LinearOp*> linears = quantize::LinearsOf(program);
  for (const LinearOp* linear : linears) {
    if (!linear->weights->format().quantized()) continue;
    throw Error(ErrorKind::kInvalidArgument,
                "the model is quantized already; start from its 16-bit weights");
  }
  const auto refuse = [&](const std::string& problem) {
    throw Error(ErrorKind::kInvalidArgument, "--group-size " + std::to_string(group_size) +
                                                 problem + "; " +
                                                 quantize::AdviseGroupSizes(linears));
  };
  if (group_size <= 0 || group_size % quantize::kSmallestGroup != 0) {
    refuse(" is not a positive multiple of 32");
  }
  for (const LinearOp* linear : linears) {
    const int width = linear->weights->cols();
    if (width % group_size == 0) continue;
    refuse(" does not divide the " + std::to_string(width) + " inputs of " + linear->site);
  }
  // With whole heads, a matrix's rows are a multiple of 32 too.
  cpu::CheckSupported(program);
}

void QuantizeModel(const std::filesystem::path& source, const Program& program,
                   const std::filesystem::path& destination, const QuantizeOptions& options) {
  CheckQuantizable(program, options.group_size);
  for (const TokenWindow& window : options.calibration) CheckTokens(window, program.vocab_size);
  const int64_t num_tokens = CountTokens(options.calibration);
  quantize::CheckCalibrationFits(program, num_tokens);
  // Every loader casts scales to the type that it computes in, so they are made exact in it.
  const WeightFormat format = {
      .bits = 4,
      .group_size = options.group_size,
      .has_zeros = true,
      .type = program.trained_type == DType::kBF16 ? DType::kBF16 : DType::kF16};
  cpu::ThreadPool pool(options.threads > 0 ? options.threads : cpu::UsableThreads());
  const quantize::Workers workers = {{*cpu::SupportedKernels().front(), pool}, options.stop};

  StagedFolder folder(destination);
  quantize::CheckpointWriter writer(source, program, format, folder.path());
  writer.CopyRest(workers);
  quantize::WriteLayers(workers, program, format, options, writer);
  writer.Finish(num_tokens);
  workers.ThrowIfStopped();
  folder.Publish();
}

}  // namespace nibble
