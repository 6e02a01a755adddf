#include "tests/support/tensor_files.h"

#include "kernels/dtype.h"

namespace nibble::test {

StoredTensor FloatTensor(const std::string& dtype, const std::vector<int64_t>& shape,
                         const std::vector<float>& values) {
  if (dtype == "F32") return {dtype, shape, BytesOf(values)};
  const DType type = dtype == "F16" ? DType::kF16 : DType::kBF16;
  std::vector<uint16_t> halves(values.size());
  for (size_t i = 0; i < values.size(); ++i) StoreAs(type, halves.data(), i, values[i]);
  return {dtype, shape, BytesOf(halves)};
}

std::string SafetensorsBytes(const std::string& header, const std::string& data) {
  return BytesOf(std::vector<uint64_t>{header.size()}) + header + data;
}

std::string SafetensorsBytes(const StoredTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += ",\"" + name + R"(":{"dtype":")" + tensor.dtype + R"(","shape":[)";
    for (size_t i = 0; i < tensor.shape.size(); ++i) {
      header += (i > 0 ? "," : "") + std::to_string(tensor.shape[i]);
    }
    header += R"(],"data_offsets":[)" + std::to_string(data.size());
    data += tensor.bytes;
    header += "," + std::to_string(data.size()) + "]}";
  }
  return SafetensorsBytes(header + "}", data);
}

}  // namespace nibble::test
