// Turns a model's files into a program that any back end can run.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "engine/base/sampling_defaults.h"
#include "engine/checkpoint/quantize.h"
#include "engine/model/program.h"

namespace nibble {

struct Model {
  // Its vocab_size is the configuration's. Lower it to the tokenizer's, if that is smaller, so that
  // padding rows are never sampled.
  Program program;
  int max_context = 0;               // The positions that the model was trained for.
  std::vector<int32_t> stop_tokens;  // Those of config.json and generation_config.json, ascending.
  SamplingDefaults sampling;
  std::string description;  // For the log: "Llama, 32 layers, 362M parameters, int4 ...".
};

// `path` is a folder of transformers' files, a GGUF file, or a folder that holds one such model.
// Checks the configuration and every tensor's name, type and shape, but leaves the matrices in
// their files until a back end packs them. Throws Error(kBadModel), naming what is broken or not
// served. Of a checkpoint that is already quantized, `quantization` touches only what is still
// plain. `served_context` is the longest sequence that will be run, or 0 for the model's whole
// context; LongRoPE's frequencies depend on it.
Model LoadModel(const std::filesystem::path& path, Quantization quantization,
                int served_context = 0);

// What LoadModel would give, judged by the configuration, or the GGUF headers, alone. Its program
// has every shape and format, but no weights to run with.
Model OutlineModel(const std::filesystem::path& path, Quantization quantization);

}  // namespace nibble
