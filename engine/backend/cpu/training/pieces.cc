#include "engine/backend/cpu/training/pieces.h"

#include <algorithm>
#include <utility>

namespace nibble::cpu {
namespace {

constexpr double kAttentionProducts = 5;  // On the way back.
// About a fiftieth of a second on two slow cores.
constexpr double kMaxAttentionWork = 5e8;

class PieceCutter {
 public:
  PieceCutter(const Tape& tape, const PassRows& rows) : tape_(tape), rows_(rows) {
    for (const int32_t position : rows.positions) max_keys_ = std::max(max_keys_, position + 1);
  }

  std::vector<Piece> Cut(const MemoryPlan& plan, bool goes_backward) && {
    const int loss = static_cast<int>(tape_.steps.size()) - 1;
    for (int step = 0; step < loss; ++step) Add(step, /*backward=*/false);
    // Each piece of the loss turns back at once, while its logits are there.
    for (const RowRange rows : RangesOf(loss)) {
      pieces_.push_back({loss, rows, false, rows.size() * RowWork(loss)});
      if (goes_backward) pieces_.push_back({loss, rows, true, rows.size() * RowWork(loss)});
    }
    const std::vector<int>& starts = tape_.layer_starts;
    for (int layer = static_cast<int>(starts.size()) - 2; goes_backward && layer >= 0; --layer) {
      const int end = std::min(starts[layer + 1], loss);
      if (end <= plan.first_adapted) break;
      for (int step = starts[layer]; step < plan.rerun_ends[layer]; ++step) Add(step, false);
      for (int step = end - 1; step >= std::max(starts[layer], plan.first_adapted); --step) {
        Add(step, /*backward=*/true);
      }
    }
    return std::move(pieces_);
  }

 private:
  void Add(int step, bool backward) {
    for (const RowRange rows : RangesOf(step)) {
      pieces_.push_back({step, rows, backward, rows.size() * RowWork(step)});
    }
  }

  double RowWork(int step) const {
    const double width = tape_.Width(step);
    const auto& op = tape_.steps[step].op;
    if (const auto* linear = std::get_if<LinearStep>(&op)) {
      return width * linear->linear.weights->cols;
    }
    if (const auto* attention = std::get_if<AttentionStep>(&op)) {
      const int window = attention->shape.window;
      return kAttentionProducts * width * (window > 0 ? std::min(window, max_keys_) : max_keys_);
    }
    if (std::holds_alternative<LossStep>(op)) return 1.0 * tape_.head().rows * tape_.head().cols;
    return width;
  }

  // Of about one size, since each has to unpack a whole matrix.
  std::vector<RowRange> RangesOf(int step) const {
    const TapeStep& own = tape_.steps[step];
    const int count = static_cast<int>(own.per_label ? rows_.labels.size() : rows_.tokens.size());
    if (std::holds_alternative<SelectStep>(own.op)) return {{0, count}};
    int size = DivideUp(count, DivideUp(count, kMaxPieceRows) * kLossPieceRows) * kLossPieceRows;
    if (std::holds_alternative<LossStep>(own.op)) size = kLossPieceRows;
    if (std::holds_alternative<AttentionStep>(own.op)) {
      const double panels = kMaxAttentionWork / RowWork(step) / kPanelRows;
      size = static_cast<int>(std::clamp<double>(panels, 1, count)) * kPanelRows;
    }
    std::vector<RowRange> ranges;
    for (int row = 0; row < count; row += size) {
      ranges.push_back({row, std::min(row + size, count)});
    }
    return ranges;
  }

  const Tape& tape_;
  const PassRows& rows_;
  int max_keys_ = 0;
  std::vector<Piece> pieces_;
};

}  // namespace

std::vector<Piece> CutIntoPieces(const Tape& tape, const MemoryPlan& plan, const PassRows& rows,
                                 bool goes_backward) {
  if (rows.labels.empty()) return {};
  return PieceCutter(tape, rows).Cut(plan, goes_backward);
}

}  // namespace nibble::cpu
