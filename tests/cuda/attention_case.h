// Random attention inputs on the device, with NaN wherever the kernels must not look.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/fp8.h"
#include "kernels/reference/attention.h"
#include "tests/cuda/fp8_oracle.h"
#include "tests/support/compare.h"
#include "tests/support/random.h"

namespace nibble::cuda {

struct ChunkSize {
  int rows = 0;
  int keys = 0;
};

class AttentionCase {
 public:
  AttentionCase(const AttentionShape& shape, DType dtype, const std::vector<ChunkSize>& sizes,
                bool fp8_cache, bool alibi = false)
      : params_{.shape = shape, .dtype = dtype, .fp8_cache = fp8_cache} {
    int num_pages = 0;
    for (const auto [rows, keys] : sizes) {
      chunks_.push_back({num_rows_, rows, keys, num_pages});
      num_rows_ += rows;
      num_pages += (keys + kPageSize - 1) / kPageSize;
    }
    test::Random random(num_rows_ + num_pages);
    pool_ = random.Normals(kPoolSize + shape.num_kv_heads * shape.head_dim, 1, dtype);
    if (fp8_cache) {
      for (float& value : pool_) value = Fp8ToFloat(FloatToFp8(value));
    }
    // Scores that spread this widely make a lost key, or one too many, show in the result.
    queries_ = random.Normals(static_cast<size_t>(num_rows_) * Cols(), 2, dtype);
    if (alibi) slopes_ = reference::AlibiSlopes(shape.num_heads);
    tables_ = random.Permutation(num_pages);
    ReleasePagesBehindTheWindow();
    cache_ = Upload(FillCache(true));

    device_queries_ = Upload(Narrowed(queries_));
    device_tables_ = Upload(tables_);
    device_chunks_ = Upload(chunks_);
    device_slopes_ = Upload(slopes_);
    params_.output.cols = Cols();
    output_ = MakeDeviceArray<uint16_t>(OutputSize(), 0xFF);
    params_.queries = device_queries_.get();
    params_.cache = cache_.get();
    params_.page_tables = device_tables_.get();
    params_.alibi_slopes = alibi ? device_slopes_.get() : nullptr;
    params_.output.data = output_.get();
  }

  const AttentionParams& params() const { return params_; }
  const std::vector<AttentionChunk>& chunks() const { return chunks_; }
  const AttentionChunk* device_chunks() const { return device_chunks_.get(); }
  // In units of 16 bits, whatever its elements.
  size_t CacheWords() const { return tables_.size() * Layout().PageBytes() / 2; }

  std::vector<uint16_t> CacheBeforeTheStep() const { return FillCache(false); }

  // Returns the output's bits, and poisons it again.
  std::vector<uint16_t> TakeOutput() {
    std::vector<uint16_t> bits = Download(output_.get(), OutputSize());
    Check(cudaMemset(output_.get(), 0xFF, OutputSize() * sizeof(uint16_t)), "poisoning");
    return bits;
  }

  // What the oracle gives for some rows of some chunks.
  struct Answer {
    std::vector<AttentionChunk> chunks;
    std::vector<int> rows;
    std::vector<float> values;
  };

  Answer Solve(const std::vector<AttentionChunk>& chunks) const {
    Answer answer = {chunks};
    for (const AttentionChunk& chunk : chunks) Append(chunk, answer);
    return answer;
  }

  // For large causal cases: a few rows, evenly spread from the first to the last.
  Answer SolveSome(int count) const {
    Answer answer = {chunks_};
    for (int i = 0; i < std::min(count, num_rows_); ++i) {
      const int row = count < num_rows_ ? i * (num_rows_ - 1) / (count - 1) : i;
      AttentionChunk chunk = *std::find_if(chunks_.rbegin(), chunks_.rend(),
                                           [&](const auto& any) { return any.first_row <= row; });
      // Later rows do not matter to this one.
      const int later_rows = chunk.first_row + chunk.num_rows - 1 - row;
      Append({row, 1, chunk.num_keys - later_rows, chunk.first_table_entry}, answer);
    }
    return answer;
  }

  // The answer's rows are right, all rows of its chunks are written, and nothing else is.
  testing::AssertionResult Matches(const std::vector<uint16_t>& bits, const Answer& answer) const {
    std::vector<float> got;
    for (const int row : answer.rows) {
      for (int col = 0; col < Cols(); ++col) {
        got.push_back(LoadAs(params_.dtype, bits.data(), params_.output.Index(row, col)));
      }
    }
    size_t unwritten = bits.size();
    for (const AttentionChunk& chunk : answer.chunks) unwritten -= chunk.num_rows * Cols();
    if (static_cast<size_t>(std::count(bits.begin(), bits.end(), kPoison)) != unwritten) {
      return testing::AssertionFailure() << "not exactly the chunks' rows were written";
    }
    // Weights and results are each rounded to the type.
    return test::AllClose(got, answer.values, params_.dtype == DType::kF16 ? 1e-3 : 8e-3);
  }

 private:
  static constexpr uint16_t kPoison = 0xFFFF;  // NaN in every type.
  static constexpr int kPoolSize = 200003;

  int Cols() const { return params_.shape.num_heads * params_.shape.head_dim; }
  size_t OutputSize() const { return params_.output.Size(num_rows_); }
  KvCache Layout() const {
    return {nullptr, params_.shape.num_kv_heads, params_.shape.head_dim, params_.fp8_cache};
  }

  std::vector<uint16_t> Narrowed(const std::vector<float>& values) const {
    std::vector<uint16_t> bits(values.size());
    for (size_t i = 0; i < bits.size(); ++i) StoreAs(params_.dtype, bits.data(), i, values[i]);
    return bits;
  }

  std::vector<uint8_t> PoolAsCached() const {
    std::vector<uint8_t> bytes(pool_.size() * Layout().ElementBytes());
    if (params_.fp8_cache) {
      std::transform(pool_.begin(), pool_.end(), bytes.begin(), FloatToFp8);
    } else {
      std::memcpy(bytes.data(), Narrowed(pool_).data(), bytes.size());
    }
    return bytes;
  }

  // Each token's keys, and its values, are a run of the pool, which makes large caches cheap.
  static size_t RunOf(const AttentionChunk& chunk, int key, KvPart part) {
    const size_t token = static_cast<size_t>(chunk.first_table_entry) * kPageSize + key;
    return (2 * token + static_cast<int>(part)) * 104729 % kPoolSize;
  }

  int FirstKeySeen(const AttentionChunk& chunk) const {
    const int window = params_.shape.window;
    return window > 0 ? std::max(chunk.num_keys - chunk.num_rows - window + 1, 0) : 0;
  }

  void ReleasePagesBehindTheWindow() {
    for (const AttentionChunk& chunk : chunks_) {
      std::fill_n(tables_.data() + chunk.first_table_entry, FirstKeySeen(chunk) / kPageSize,
                  kNoPage);
    }
  }

  std::vector<uint16_t> FillCache(bool with_own_rows) const {
    const KvCache layout = Layout();
    const int size = layout.ElementBytes();
    const std::vector<uint8_t> pool = PoolAsCached();
    std::vector<uint16_t> cache(CacheWords(), kPoison);
    for (const AttentionChunk& chunk : chunks_) {
      const int32_t* table = tables_.data() + chunk.first_table_entry;
      const int end = chunk.num_keys - (with_own_rows ? 0 : chunk.num_rows);
      for (int key = FirstKeySeen(chunk); key < end; ++key) {
        for (const KvPart part : {KvPart::kKeys, KvPart::kValues}) {
          const uint8_t* from = &pool[RunOf(chunk, key, part) * size];
          for (int head = 0; head < layout.num_kv_heads; ++head) {
            for (int dim = 0; dim < layout.head_dim; dim += 8, from += 8 * size) {
              const size_t at =
                  layout.Index(table[key / kPageSize], head, part, key % kPageSize, dim);
              std::memcpy(&cache[at * size / 2], from, 8 * size);
            }
          }
        }
      }
    }
    return cache;
  }

  std::vector<float> Gather(const AttentionChunk& chunk, KvPart part) const {
    const int width = params_.shape.num_kv_heads * params_.shape.head_dim;
    std::vector<float> dense(static_cast<size_t>(chunk.num_keys) * width);
    for (int key = 0; key < chunk.num_keys; ++key) {
      std::copy_n(&pool_[RunOf(chunk, key, part)], width, &dense[static_cast<size_t>(key) * width]);
    }
    return dense;
  }

  void Append(const AttentionChunk& chunk, Answer& answer) const {
    const float* first = queries_.data() + static_cast<size_t>(chunk.first_row) * Cols();
    const std::vector<float> values =
        reference::Attention(params_.shape, {first, first + chunk.num_rows * Cols()},
                             Gather(chunk, KvPart::kKeys), Gather(chunk, KvPart::kValues), slopes_);
    answer.values.insert(answer.values.end(), values.begin(), values.end());
    for (int row = 0; row < chunk.num_rows; ++row) answer.rows.push_back(chunk.first_row + row);
  }

  AttentionParams params_;
  int num_rows_ = 0;
  std::vector<AttentionChunk> chunks_;
  std::vector<int32_t> tables_;
  std::vector<float> pool_;
  std::vector<float> queries_;
  std::vector<float> slopes_;
  DeviceArray<uint16_t> cache_;
  DeviceArray<uint16_t> device_queries_;
  DeviceArray<uint16_t> output_;
  DeviceArray<int32_t> device_tables_;
  DeviceArray<AttentionChunk> device_chunks_;
  DeviceArray<float> device_slopes_;
};

inline AttentionShape ShapeOf(int num_heads, int num_kv_heads, int head_dim, int window = 0,
                              bool causal = true) {
  return {num_heads, num_kv_heads, head_dim, 1 / std::sqrt(static_cast<float>(head_dim)),
          window,    causal};
}

}  // namespace nibble::cuda
