// Loads everything that serving one model takes, and logs what it chose.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/base/sampling_defaults.h"
#include "engine/engine.h"
#include "engine/text/chat/chat_template.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "server/cli/serve_flags.h"

namespace nibble {

struct ServedModel {
  Tokenizer tokenizer;
  ChatTemplate chat_template;
  std::vector<int32_t> end_tokens;
  SamplingDefaults sampling;
  std::vector<LoraSite> lora_sites;
  std::unique_ptr<Engine> engine;
};

ServedModel LoadServedModel(const std::filesystem::path& path, const ServeFlags& flags);

}  // namespace nibble
