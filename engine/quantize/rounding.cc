#include "engine/quantize/rounding.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace nibble::quantize {
namespace {

constexpr float kTopLevel = 15;

// The levels of one group, for each of a panel's rows.
struct Grid {
  Column scales;
  Column inverses;  // 0 where the scale is.
  Column zeros;
};

struct Extent {
  Column low = {};  // It includes zero, so that zero has a level.
  Column high = {};
};

// Floats near 1.5 * 2^23 are 1 apart. Unlike std::nearbyint, this vectorizes on any processor.
float NearestInteger(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

float ClampLevel(float level) {
  const float raised = level > 0 ? level : 0;
  return raised < kTopLevel ? raised : kTopLevel;
}

float NearestLevel(const Grid& grid, int lane, float weight) {
  return ClampLevel(NearestInteger(weight * grid.inverses[lane]) + grid.zeros[lane]);
}

Column NearestLevels(const Grid& grid, const Column& weights) {
  Column levels;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    levels[lane] = NearestLevel(grid, lane, weights[lane]);
  }
  return levels;
}

Column RoundingErrors(const Grid& grid, const Column& weights, const Column& levels) {
  Column errors;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    errors[lane] = weights[lane] - grid.scales[lane] * (levels[lane] - grid.zeros[lane]);
  }
  return errors;
}

// Its top is NaN if a weight is not finite.
Extent ExtentOf(std::span<const Column> group) {
  Extent extent;
  Column zero_or_nan = {};
  for (const Column& weights : group) {
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const float weight = weights[lane];
      extent.low[lane] = weight < extent.low[lane] ? weight : extent.low[lane];
      extent.high[lane] = weight > extent.high[lane] ? weight : extent.high[lane];
      zero_or_nan[lane] += weight * 0;
    }
  }
  AddScaled(extent.high, 1, zero_or_nan);
  return extent;
}

// Levels are chosen against the scale as it will be stored, not the exact one. They start at the
// extent's bottom.
Grid CoverExtent(const Extent& extent, float share, DType type) {
  Grid grid;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const float exact = share * (extent.high[lane] - extent.low[lane]) / kTopLevel;
    const float scale =
        type == DType::kF16 ? F16ToFloat(FloatToF16(exact)) : BF16ToFloat(FloatToBF16(exact));
    if (!std::isfinite(scale)) {
      throw Error(ErrorKind::kBadModel, "a weight is not finite, or too large");
    }
    grid.scales[lane] = std::isnormal(scale) ? scale : 0;
    grid.inverses[lane] = std::isnormal(scale) ? 1 / scale : 0;
    grid.zeros[lane] = ClampLevel(NearestInteger(-extent.low[lane] * grid.inverses[lane]));
  }
  return grid;
}

Column CostOfGrid(const Grid& grid, std::span<const Column> group, const float* costs) {
  Column total = {};
  for (const Column& weights : group) {
    const float cost = *costs++;
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const float steps = NearestLevel(grid, lane, weights[lane]) - grid.zeros[lane];
      const float error = weights[lane] - grid.scales[lane] * steps;
      total[lane] += cost * error * error;
    }
  }
  return total;
}

// Tries narrower and slightly wider grids, each with the two zeros that centre it best. A narrower
// one clips the extremes to serve the rest, which pays only when the inputs say which matter.
Grid SearchGrid(std::span<const Column> group, const float* costs, DType type) {
  constexpr float kShares[] = {1.03F, 1, 0.98F, 0.96F, 0.94F, 0.92F, 0.9F, 0.87F, 0.84F, 0.8F};
  const Extent extent = ExtentOf(group);
  Grid best = CoverExtent(extent, 1, type);
  Column least = CostOfGrid(best, group, costs);
  for (const float share : kShares) {
    Grid grid = CoverExtent(extent, share, type);
    for (const float shift : {-0.5F, 0.5F}) {
      for (int lane = 0; lane < kPanelRows; ++lane) {
        const float middle = (extent.low[lane] + extent.high[lane]) / 2 * grid.inverses[lane];
        grid.zeros[lane] = ClampLevel(NearestInteger(kTopLevel / 2 - middle + shift));
      }
      const Column cost = CostOfGrid(grid, group, costs);
      for (int lane = 0; lane < kPanelRows; ++lane) {
        if (!(cost[lane] < least[lane])) continue;
        least[lane] = cost[lane];
        best.scales[lane] = grid.scales[lane];
        best.inverses[lane] = grid.inverses[lane];
        best.zeros[lane] = grid.zeros[lane];
      }
    }
  }
  return best;
}

// Rounds kPanelRows rows, which have nothing to do with any others.
class PanelRounder {
 public:
  PanelRounder(const WeightSource& plain, int first_row, const WeightFormat& format)
      : first_row_(first_row), format_(format), weights_(plain.cols()), levels_(plain.cols()) {
    const std::vector<float> rows = ReadPlainRows(plain, first_row, first_row + kPanelRows);
    for (size_t col = 0; col < weights_.size(); ++col) {
      for (int lane = 0; lane < kPanelRows; ++lane) {
        weights_[col][lane] = rows[lane * weights_.size() + col];
      }
    }
  }

  void RoundToNearest() {
    for (size_t col = 0; col < weights_.size(); ++col) {
      if (col % format_.group_size == 0) {
        grids_.push_back(CoverExtent(ExtentOf(GroupAt(col)), 1, format_.type));
      }
      levels_[col] = NearestLevels(grids_.back(), weights_[col]);
    }
  }

  // The grids are fixed first, so that the file needs no record of the columns' order.
  void RoundWithFeedback(const cpu::KernelTable& kernels, const Feedback& feedback) {
    for (size_t col = 0; col < weights_.size(); col += format_.group_size) {
      grids_.push_back(SearchGrid(GroupAt(col), &feedback.costs[col], format_.type));
    }
    Panel errors(weights_.size());  // By step.
    for (size_t index = feedback.blocks.size(); index-- > 0;) {
      const Feedback::Block& block = feedback.blocks[index];
      const size_t first = index * kPanelRows;
      std::array<Column, kPanelRows> aims;
      for (int k = 0; k < kPanelRows; ++k) aims[k] = weights_[feedback.columns[first + k]];
      AddProduct(kernels, block.later.data(), std::span(errors).subspan(first + kPanelRows), aims);
      for (int j = kPanelRows - 1; j >= 0; --j) {
        const int col = feedback.columns[first + j];
        const Grid& grid = grids_[col / format_.group_size];
        levels_[col] = NearestLevels(grid, aims[j]);
        errors[first + j] = RoundingErrors(grid, weights_[col], levels_[col]);
        for (int k = 0; k < j; ++k) AddScaled(aims[k], block.within[k][j], errors[first + j]);
      }
    }
  }

  void Store(RoundedMatrix& matrix) const {
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const size_t row = first_row_ + lane;
      uint8_t* values = &matrix.values[row * levels_.size() / 2];
      for (size_t col = 0; col < levels_.size(); col += 2) {
        values[col / 2] = static_cast<uint8_t>(levels_[col][lane] + 16 * levels_[col + 1][lane]);
      }
      for (size_t group = 0; group < grids_.size(); ++group) {
        matrix.scales[row * grids_.size() + group] = grids_[group].scales[lane];
        matrix.zeros[row * grids_.size() + group] = static_cast<uint8_t>(grids_[group].zeros[lane]);
      }
    }
  }

 private:
  std::span<const Column> GroupAt(size_t col) const {
    return std::span(weights_).subspan(col, format_.group_size);
  }

  const int first_row_;
  const WeightFormat format_;
  Panel weights_;
  Panel levels_;
  std::vector<Grid> grids_;
};

}  // namespace

RoundedMatrix::RoundedMatrix(int rows, int cols, const WeightFormat& format)
    : WeightSource(rows, cols, format),
      values(rows * format.RowBytes(cols)),
      scales(static_cast<size_t>(rows) * format.NumGroups(cols)),
      zeros(scales.size()) {}

void RoundedMatrix::ReadRows(int begin, int end, const WeightRows& out) const {
  const size_t row_bytes = format().RowBytes(cols());
  const size_t groups = format().NumGroups(cols());
  std::copy_n(values.data() + begin * row_bytes, (end - begin) * row_bytes, out.values);
  std::copy_n(scales.data() + begin * groups, (end - begin) * groups, out.scales);
  std::copy_n(zeros.data() + begin * groups, (end - begin) * groups, out.zeros);
}

std::shared_ptr<const RoundedMatrix> RoundMatrix(const Workers& workers, const WeightSource& plain,
                                                 const WeightFormat& format,
                                                 const Feedback* feedback) {
  const auto matrix = std::make_shared<RoundedMatrix>(plain.rows(), plain.cols(), format);
  workers.ForEach(plain.rows() / kPanelRows, [&](int panel) {
    PanelRounder rounder(plain, panel * kPanelRows, format);
    if (feedback != nullptr) {
      rounder.RoundWithFeedback(workers.context.kernels, *feedback);
    } else {
      rounder.RoundToNearest();
    }
    rounder.Store(*matrix);
  });
  return matrix;
}

}  // namespace nibble::quantize
