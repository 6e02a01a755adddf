// Host data in and out of the layouts that the CUDA linear kernels use.
#pragma once

#include <span>
#include <vector>

#include "kernels/cuda/linear/linear.h"
#include "kernels/cuda/linear/upload.h"

namespace nibble::cuda {

// Owns device memory for as long as a test or benchmark runs.
class Operands {
 public:
  explicit Operands(DType type) : type_(type) {}

  template <typename T>
  T* Filled(size_t count, int byte = 0) {
    return reinterpret_cast<T*>(
        memory_.emplace_back(MakeDeviceArray<uint8_t>(count * sizeof(T), byte)).get());
  }

  template <typename T>
  T* Copy(const std::vector<T>& host) {
    T* device = Filled<T>(host.size());
    Check(cudaMemcpy(device, host.data(), host.size() * sizeof(T), cudaMemcpyHostToDevice),
          "a copy");
    return device;
  }

  PackedMatrix Pack(const WeightSource& source) {
    WeightUpload upload = {&source, PackedMatrix::For(source, type_)};
    upload.matrix.data = Filled<uint8_t>(upload.matrix.Bytes(), 0xFF);
    UploadWeights({&upload, 1}, 2);
    return upload.matrix;
  }

  // `values` is [rows][cols].
  Activations Lay(std::span<const float> values, int cols) {
    Activations activations = {nullptr, cols};
    std::vector<uint16_t> host(activations.Size(values.size() / cols));
    for (size_t i = 0; i < values.size(); ++i) {
      StoreAs(type_, host.data(), activations.Index(i / cols, i % cols), values[i]);
    }
    activations.data = Copy(host);
    return activations;
  }

  // Filled with NaN.
  Activations Poisoned(int rows, int cols) {
    return {Filled<uint16_t>(Activations{nullptr, cols}.Size(rows), 0xFF), cols};
  }

  std::vector<float> Read(const Activations& activations, int rows) const {
    const auto host =
        Download(static_cast<const uint16_t*>(activations.data), activations.Size(rows));
    std::vector<float> values(static_cast<size_t>(rows) * activations.cols);
    for (size_t i = 0; i < values.size(); ++i) {
      values[i] =
          LoadAs(type_, host.data(), activations.Index(i / activations.cols, i % activations.cols));
    }
    return values;
  }

  LinearWorkspace Workspace() {
    constexpr size_t kBlocks = LinearWorkspace::kMaxBlocks;
    return {Filled<float>(kBlocks * LinearWorkspace::kSumsPerBlock, 0xFF), Filled<int>(kBlocks)};
  }

 private:
  DType type_;
  std::vector<DeviceArray<uint8_t>> memory_;
};

}  // namespace nibble::cuda
