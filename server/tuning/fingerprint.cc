#include "server/tuning/fingerprint.h"

#include <openssl/sha.h>
#include <spdlog/fmt/fmt.h>

#include <array>
#include <vector>

#include "engine/model/model.h"

namespace nibble::tuning {
namespace {

void AppendFirstRow(const WeightSource& weights, std::vector<float>& values) {
  const WeightFormat& format = weights.format();
  WeightRowBuffer buffer(format, 1, weights.cols());
  const WeightRows row = buffer.rows();
  weights.ReadRows(0, 1, row);
  for (int col = 0; col < weights.cols(); ++col) {
    if (!format.quantized()) {
      values.push_back(LoadAs(format.type, row.values, col));
      continue;
    }
    const int group = col / format.group_size;
    const int level =
        format.bits == 4 ? row.values[col / 2] >> (col % 2 * 4) & 15 : row.values[col];
    values.push_back(row.scales[group] * static_cast<float>(level - row.zeros[group]) +
                     (format.has_offsets ? row.offsets[group] : 0));
  }
}

}  // namespace

std::string FingerprintOf(const std::filesystem::path& model) {
  const Program program = LoadModel(model, Quantization::kNone).program;
  std::vector<float> values;
  for (const Op& op : program.ops) {
    if (const auto* linear = std::get_if<LinearOp>(&op)) AppendFirstRow(*linear->weights, values);
  }
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest = {};
  SHA256(reinterpret_cast<const unsigned char*>(values.data()), values.size() * sizeof(float),
         digest.data());
  std::string text;
  for (const unsigned char byte : digest) text += fmt::format("{:02x}", byte);
  return text;
}

}  // namespace nibble::tuning
