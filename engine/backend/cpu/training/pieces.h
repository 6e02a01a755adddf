// Cuts a pass into the pieces between which training can pause. They depend on the pass alone, so
// no result depends on where it does.
#pragma once

#include <vector>

#include "engine/backend/cpu/training/memory_plan.h"
#include "engine/backend/cpu/training/pass_rows.h"
#include "kernels/cpu/linear_backward.h"

namespace nibble::cpu {

constexpr int kMaxPieceRows = kMaxBackwardTokens;
// A head is tens of times the size of another matrix, and only these rows' logits exist at a time.
// Every register tile divides it.
constexpr int kLossPieceRows = 24;

// One step, in one direction, for some rows.
struct Piece {
  int step;
  RowRange rows;
  bool backward;
  double work;  // Roughly, in multiply-adds.
};

// In the order in which they run.
std::vector<Piece> CutIntoPieces(const Tape& tape, const MemoryPlan& plan, const PassRows& rows,
                                 bool goes_backward);

}  // namespace nibble::cpu
