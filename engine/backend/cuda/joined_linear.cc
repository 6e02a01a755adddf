#include "engine/backend/cuda/joined_linear.h"

#include <algorithm>

#include "engine/base/error.h"

namespace nibble::cuda {
namespace {

int TotalRows(const std::vector<const LinearOp*>& parts) {
  int rows = 0;
  for (const LinearOp* part : parts) rows += part->weights->rows();
  return rows;
}

}  // namespace

JoinedLinear::JoinedLinear(std::vector<const LinearOp*> parts)
    : WeightSource(TotalRows(parts), parts[0]->weights->cols(), parts[0]->weights->format()),
      parts_(std::move(parts)) {
  for (const LinearOp* part : parts_) {
    if (part->weights->format() == format()) continue;
    throw Error(ErrorKind::kBadModel, "on a GPU, " + parts_[0]->site + " and " + part->site +
                                          " must be stored in one format; use --device cpu");
  }
  origins_.reserve(rows());
}

JoinedLinear::JoinedLinear(const AttentionStage& stage)
    : JoinedLinear(std::vector{stage.queries, stage.keys, stage.values}) {
  const int head_dim = stage.attention->shape.head_dim;
  for (int part = 0; part < 3; ++part) {
    const bool turns = parts_[part] != stage.values;
    for (int row = 0; row < parts_[part]->weights->rows(); ++row) {
      const int dim = row % head_dim;
      origins_.push_back({part, turns ? row - dim + RotarySourceDim(dim, head_dim) : row});
    }
  }
}

JoinedLinear::JoinedLinear(const GatedStage& stage)
    : JoinedLinear(std::vector{stage.gate, stage.up}) {
  for (int row = 0; row < rows(); ++row) origins_.push_back({row % 2, row / 2});
}

void JoinedLinear::ReadRows(int begin, int end, const WeightRows& out) const {
  for (int part = 0; part < std::ssize(parts_); ++part) ReadPart(part, begin, end, out);
}

// Reads the range of the part that covers its share of the rows, then deals them out.
void JoinedLinear::ReadPart(int part, int begin, int end, const WeightRows& out) const {
  int first = rows();
  int last = -1;
  for (int row = begin; row < end; ++row) {
    if (origins_[row].part != part) continue;
    first = std::min(first, origins_[row].row);
    last = std::max(last, origins_[row].row);
  }
  if (last < first) return;

  const size_t count = last - first + 1;
  const size_t bytes = format().RowBytes(cols());
  const size_t groups = format().NumGroups(cols());
  // Kept from call to call: fresh memory would cost a page fault for every 4 KB of the model.
  thread_local std::vector<uint8_t> values;
  thread_local std::vector<float> scales;
  thread_local std::vector<uint8_t> zeros;
  values.resize(count * bytes);
  scales.resize(count * groups);
  zeros.resize(count * groups);
  parts_[part]->weights->ReadRows(first, last + 1, {values.data(), scales.data(), zeros.data()});

  for (int row = begin; row < end; ++row) {
    if (origins_[row].part != part) continue;
    const size_t from = origins_[row].row - first;
    const size_t to = row - begin;
    std::copy_n(values.data() + from * bytes, bytes, out.values + to * bytes);
    std::copy_n(scales.data() + from * groups, groups, out.scales + to * groups);
    std::copy_n(zeros.data() + from * groups, groups, out.zeros + to * groups);
  }
}

std::vector<float> JoinedLinear::Bias() const {
  std::vector<float> bias;
  for (int row = 0; row < rows(); ++row) {
    const std::vector<float>& own = parts_[origins_[row].part]->bias;
    if (own.empty()) continue;
    bias.resize(rows());
    bias[row] = own[origins_[row].row];
  }
  return bias;
}

}  // namespace nibble::cuda
