#include "engine/backend/cuda/joined_linear.h"

#include <algorithm>

namespace nibble::cuda {
namespace {

int TotalRows(const std::vector<JoinedLinear::Part>& parts) {
  int rows = 0;
  for (const JoinedLinear::Part& part : parts) rows += part.linear->weights->rows();
  return rows;
}

int SourceRow(int row, const RotaryTable* rotary) {
  if (rotary == nullptr) return row;
  const int dim = row % rotary->HeadDim();
  return row - dim + RotarySourceDim(dim, *rotary);
}

}  // namespace

int RotarySourceDim(int dim, const RotaryTable& rotary) {
  const int pairs = rotary.frequencies.size();
  return dim < 2 * pairs ? dim / 2 + dim % 2 * pairs : dim;
}

bool CanJoin(const LinearOp& a, const LinearOp& b) {
  return a.weights->format() == b.weights->format() &&
         std::ranges::equal(a.weights->input_order(), b.weights->input_order());
}

JoinedLinear::JoinedLinear(std::vector<Part> parts, Order order)
    : WeightSource(TotalRows(parts), parts[0].linear->weights->cols(),
                   parts[0].linear->weights->format()),
      parts_(std::move(parts)),
      origins_(rows()) {
  const int num_parts = parts_.size();
  int next = 0;
  for (int part = 0; part < num_parts; ++part) {
    for (int row = 0; row < parts_[part].linear->weights->rows(); ++row) {
      origins_[order == Order::kEndToEnd ? next++ : row * num_parts + part] = {
          part, SourceRow(row, parts_[part].rotary)};
    }
  }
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
  thread_local std::vector<float> offsets;
  values.resize(count * bytes);
  scales.resize(count * groups);
  zeros.resize(count * groups);
  offsets.resize(count * groups);
  parts_[part].linear->weights->ReadRows(
      first, last + 1, {values.data(), scales.data(), zeros.data(), offsets.data()});

  for (int row = begin; row < end; ++row) {
    if (origins_[row].part != part) continue;
    const size_t from = origins_[row].row - first;
    const size_t to = row - begin;
    std::copy_n(values.data() + from * bytes, bytes, out.values + to * bytes);
    std::copy_n(scales.data() + from * groups, groups, out.scales + to * groups);
    std::copy_n(zeros.data() + from * groups, groups, out.zeros + to * groups);
    if (format().has_offsets)
      std::copy_n(offsets.data() + from * groups, groups, out.offsets + to * groups);
  }
}

std::vector<float> JoinedLinear::Bias() const {
  std::vector<float> bias;
  for (int row = 0; row < rows(); ++row) {
    const std::vector<float>& own = parts_[origins_[row].part].linear->bias;
    if (own.empty()) continue;
    bias.resize(rows());
    bias[row] = own[origins_[row].row];
  }
  return bias;
}

void JoinedLinear::Place(const PackedMatrix& matrix, Placements& placements) const {
  std::vector<Placement*> by_part;
  for (const Part& part : parts_) {
    const WeightSource* source = part.linear->weights.get();
    by_part.push_back(&(placements[source] = {&matrix, std::vector<int32_t>(source->rows())}));
  }
  for (int row = 0; row < rows(); ++row) by_part[origins_[row].part]->rows[origins_[row].row] = row;
}

}  // namespace nibble::cuda
