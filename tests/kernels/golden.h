// Recorded inputs and outputs of GPU kernels that we did not write. A file's tensors are named
// "<case>.<tensor>", and its metadata maps each case to a JSON object of scalar arguments.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/checkpoint/safetensors.h"

namespace nibble::test {

struct GoldenCase {
  std::string name;
  std::map<std::string, double> arguments;
  std::map<std::string, Tensor> tensors;

  int Int(const std::string& argument) const { return static_cast<int>(arguments.at(argument)); }
  std::vector<float> Floats(const std::string& tensor) const {
    return tensors.at(tensor).ToFloats();
  }
};

// The cases of golden/<file>.safetensors whose names start with `prefix`. Throws if there are none.
std::vector<GoldenCase> GoldenCases(const std::string& file, const std::string& prefix = "");

// The same from the folder that NIBBLE_TEST_GOLDEN names, which has the recordings of the training
// kernels. Empty if it is not set.
std::vector<GoldenCase> TrainingGoldenCases(const std::string& file,
                                            const std::string& prefix = "");

constexpr const char* kNoTrainingGolden = "NIBBLE_TEST_GOLDEN is not set";

}  // namespace nibble::test
