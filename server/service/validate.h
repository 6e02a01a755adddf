// The one check of a request's values, for every transport, and the limits that it applies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "server/service/request.h"

namespace nibble {

constexpr int kMaxChoicesPerPrompt = 128;
constexpr size_t kMaxChoicesPerRequest = 1024;
constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopStringBytes = 1024;
constexpr size_t kMaxStopTokens = 1024;
constexpr size_t kMaxCacheSaltBytes = 1024;
constexpr size_t kMaxTools = 1024;
constexpr size_t kMaxToolNameBytes = 256;

// Throws Error(kInvalidArgument) with the message "`field` complaint".
[[noreturn]] void RefuseField(const std::string& field, const std::string& complaint);

// For a transport to call before it converts them, which takes far more memory than their bytes.
void ValidateNumPrompts(size_t num_prompts);

// Checks all but the prompts' contents.
void ValidateOptions(const GenerateRequest& request, int vocab_size);

void ValidateTokens(std::span<const int32_t> tokens, int vocab_size, const std::string& field);

}  // namespace nibble
