#include "engine/backend/cpu/training/parameters.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "engine/base/error.h"
#include "kernels/cpu/optimizers.h"
#include "kernels/cpu/transpose.h"

namespace nibble::cpu {
namespace {

// Few enough that a float holds the sum of their squares well.
constexpr size_t kFloatsPerPart = 8192;

}  // namespace

Parameters::Parameters(const Context& context, AdapterLayout layout, const TrainerState& state,
                       Optimizer optimizer)
    : context_(context),
      layout_(std::move(layout)),
      pairs_(state.adapter.pairs),
      optimizer_(optimizer),
      count_(state.adapter.values.size()),
      memory_(MapArray<float>(SizeBytes(layout_, optimizer) / sizeof(float))),
      values_(memory_.get()),
      gradients_(values_ + count_),
      rest_(gradients_ + count_) {
  layout_.Import(state.adapter.values.data(), values_);
  if (optimizer != Optimizer::kAdamW || state.moments.empty()) return;
  if (state.moments.size() != 2 * count_) {
    throw Error(ErrorKind::kInternal, "the optimizer's state is that of another adapter");
  }
  for (const size_t start : {size_t{0}, count_}) {
    layout_.Import(&state.moments[start], rest_ + start);
  }
}

size_t Parameters::SizeBytes(const AdapterLayout& layout, Optimizer optimizer) {
  size_t count = 0;
  size_t largest = 0;
  for (const AdapterLayout::Tensor& tensor : layout.tensors()) {
    count += tensor.size();
    largest = std::max(largest, tensor.size());
  }
  return 2 * (count + (optimizer == Optimizer::kAdamW ? count : largest)) * sizeof(float);
}

// Covers the gradients with calls body(part, gradients, count).
template <typename Body>
void Parameters::ForEachPart(const Body& body) const {
  context_.pool.ForRanges(DivideUp(count_, kFloatsPerPart), 1, [&](int begin, int end) {
    for (int part = begin; part < end; ++part) {
      const size_t first = part * kFloatsPerPart;
      body(part, gradients_ + first, static_cast<int>(std::min(kFloatsPerPart, count_ - first)));
    }
  });
}

double Parameters::GradientNorm() const {
  std::vector<float> squares(DivideUp(count_, kFloatsPerPart));
  ForEachPart([&](int part, const float* gradients, int count) {
    context_.kernels.multiply_rows(
        {1, 1, count, {gradients, 0}, {gradients, 0}, 1, &squares[part]});
  });
  return std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

void Parameters::Update(const OptimizerStep& step) {
  if (optimizer_ == Optimizer::kAdamW) {
    AdamW(context_, step, count_, gradients_, values_, rest_, rest_ + count_);
  } else {
    StepQpola(step);
  }
  ForEachPart(
      [](int /*part*/, float* gradients, int count) { std::fill_n(gradients, count, 0.F); });
}

// Its groups are of neighbours in the adapter's own layout.
void Parameters::StepQpola(const OptimizerStep& step) {
  for (const AdapterLayout::Tensor& tensor : layout_.tensors()) {
    float* values = values_ + tensor.offset;
    const float* gradients = gradients_ + tensor.offset;
    if (!tensor.transposed) {
      Qpola(context_, step, tensor.size(), gradients, values);
      continue;
    }
    float* own_values = rest_;
    float* own_gradients = rest_ + tensor.size();
    Transpose(values, tensor.rows, tensor.cols, tensor.rows, own_values, tensor.cols);
    Transpose(gradients, tensor.rows, tensor.cols, tensor.rows, own_gradients, tensor.cols);
    Qpola(context_, step, tensor.size(), own_gradients, own_values);
    Transpose(own_values, tensor.cols, tensor.rows, tensor.cols, values, tensor.rows);
  }
}

std::vector<float> Parameters::ReadGradients() const {
  std::vector<float> gradients(count_);
  layout_.Export(gradients_, gradients.data());
  return gradients;
}

TrainerState Parameters::ReadState() const {
  TrainerState state = {.adapter = {pairs_, std::vector<float>(count_)}};
  layout_.Export(values_, state.adapter.values.data());
  if (optimizer_ != Optimizer::kAdamW) return state;
  state.moments.resize(2 * count_);
  for (const size_t start : {size_t{0}, count_}) {
    layout_.Export(rest_ + start, state.moments.data() + start);
  }
  return state;
}

}  // namespace nibble::cpu
