// Writes a model's folder anew in the compressed-tensors layout: the linear layers as they are
// rounded, and the other tensors and the tokenizer's files as they were.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "engine/checkpoint/safetensors.h"
#include "engine/checkpoint/safetensors_writer.h"
#include "engine/model/program.h"
#include "engine/quantize/rounding.h"

namespace nibble::quantize {

class CheckpointWriter {
 public:
  // `program` is what the folder `source` loads as, and `target` an empty folder.
  CheckpointWriter(std::filesystem::path source, const Program& program, const WeightFormat& format,
                   std::filesystem::path target);

  // Copies all that is not quantized.
  void CopyRest(const Workers& workers);

  // Writes a layer's next rows: a fused layer comes in parts.
  void Append(const std::string& site, const RoundedMatrix& matrix);

  // Writes config.json, last, so that nothing takes the folder for a model before it is one.
  void Finish(int64_t calibration_tokens);

 private:
  const std::filesystem::path source_;
  const std::filesystem::path target_;
  const WeightFormat format_;
  std::map<std::string, TensorShape> layers_;  // By site.
  std::map<std::string, Tensor> rest_;
  SafetensorsWriter file_;
};

}  // namespace nibble::quantize
