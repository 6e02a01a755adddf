// Opens all that a model consists of, from a folder of transformers' files or from GGUF.
#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include "engine/model/model.h"
#include "engine/text/chat/chat_template.h"
#include "engine/text/tokenizer/tokenizer.h"

namespace nibble {

struct OpenOptions {
  Quantization quantization = Quantization::kNone;
  int served_context = 0;                    // See LoadModel.
  std::filesystem::path chat_template_file;  // If not empty, it replaces the model's template.
};

struct OpenedModel {
  Model model;  // Its program samples only tokens that the tokenizer has.
  Tokenizer tokenizer;
  ChatTemplate chat_template;
  std::vector<int32_t> end_tokens;  // The model's stop tokens and the tokenizer's, ascending.
};

// `path` is as for LoadModel. These throw Error(kBadModel).
OpenedModel OpenModel(const std::filesystem::path& path, const OpenOptions& options = {});
Tokenizer OpenTokenizer(const std::filesystem::path& path);

}  // namespace nibble
