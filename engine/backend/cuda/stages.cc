#include "engine/backend/cuda/stages.h"

#include <optional>
#include <span>
#include <string>

#include "engine/base/error.h"

namespace nibble::cuda {
namespace {

// Reads operations off the front of a list.
class OpReader {
 public:
  explicit OpReader(std::span<const Op> ops) : ops_(ops) {}

  // The next operation if it is a T, else null.
  template <typename T>
  const T* Take() {
    const T* op = ops_.empty() ? nullptr : std::get_if<T>(&ops_.front());
    if (op != nullptr) ops_ = ops_.subspan(1);
    return op;
  }

  size_t remaining() const { return ops_.size(); }

 private:
  std::span<const Op> ops_;
};

std::optional<Stage> ReadAttention(OpReader& reader, const LinearOp* queries, const LinearOp* keys,
                                   const LinearOp* values) {
  const AttentionStage stage = {queries,
                                keys,
                                values,
                                reader.Take<NormOp>(),
                                reader.Take<NormOp>(),
                                reader.Take<RotaryOp>(),
                                reader.Take<AttentionOp>()};
  const AttentionOp* attention = stage.attention;
  if (stage.rotary == nullptr || attention == nullptr) return std::nullopt;
  const auto norms_heads = [&](const NormOp* norm, ValueId value) {
    return norm != nullptr && norm->in == value && norm->out == value &&
           std::ssize(norm->gain) == attention->shape.head_dim &&
           norm->epsilon == stage.query_norm->epsilon;
  };
  const bool norms_fit =
      stage.query_norm == nullptr ||
      (norms_heads(stage.query_norm, queries->out) && norms_heads(stage.key_norm, keys->out));
  const bool wired = keys->in == queries->in && values->in == queries->in &&
                     stage.rotary->queries == queries->out && stage.rotary->keys == keys->out &&
                     attention->queries == queries->out && attention->keys == keys->out &&
                     attention->values == values->out;
  if (!norms_fit || !wired) return std::nullopt;
  return stage;
}

std::optional<Stage> Checked(const ResidualStage& stage) {
  const ValueId addend = stage.linear->out;
  const NormOp* own = stage.addend_norm;
  const bool norm_fits = own == nullptr || (own->in == addend && own->out == addend &&
                                            std::ssize(own->gain) == stage.linear->weights->rows());
  const bool wired =
      stage.add->addend == addend && stage.norm != nullptr && stage.norm->in == stage.add->sum;
  if (!norm_fits || !wired) return std::nullopt;
  return stage;
}

std::optional<Stage> ReadStage(OpReader& reader) {
  if (const auto* logits = reader.Take<LogitsOp>()) return LogitsStage{logits};
  if (const auto* embed = reader.Take<EmbedOp>()) {
    const auto* norm = reader.Take<NormOp>();
    if (norm == nullptr || norm->in != embed->out) return std::nullopt;
    return EmbedStage{embed, norm};
  }
  const auto* first = reader.Take<LinearOp>();
  if (first == nullptr) return std::nullopt;
  const auto* addend_norm = reader.Take<NormOp>();
  if (const auto* add = reader.Take<AddOp>())
    return Checked({first, addend_norm, add, reader.Take<NormOp>()});
  if (addend_norm != nullptr) return std::nullopt;
  const auto* second = reader.Take<LinearOp>();
  if (second == nullptr) return std::nullopt;
  if (const auto* gated = reader.Take<GatedActivationOp>()) {
    const bool wired =
        second->in == first->in && gated->gate == first->out && gated->up == second->out;
    if (!wired) return std::nullopt;
    return GatedStage{first, second, gated};
  }
  const auto* third = reader.Take<LinearOp>();
  if (third == nullptr) return std::nullopt;
  return ReadAttention(reader, first, second, third);
}

}  // namespace

std::vector<Stage> FuseStages(const Program& program) {
  std::vector<Stage> stages;
  for (OpReader reader(program.ops); reader.remaining() > 0;) {
    const size_t index = program.ops.size() - reader.remaining();
    const std::optional<Stage> stage = ReadStage(reader);
    if (!stage) {
      throw Error(ErrorKind::kBadModel,
                  "the CUDA back end has no kernel for the operations from number " +
                      std::to_string(index) + " on; use --device cpu");
    }
    stages.push_back(*stage);
  }
  return stages;
}

}  // namespace nibble::cuda
