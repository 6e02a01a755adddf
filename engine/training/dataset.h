// Training data as tokens: what the model is shown, and which of it the model is to learn to write.
#pragma once

#include <cstdint>
#include <filesystem>
#include <stop_token>
#include <string>
#include <vector>

namespace nibble {

class ChatTemplate;
class Tokenizer;

constexpr int64_t kMaxTrainingFileBytes = int64_t{512} << 20;
constexpr int kDefaultMaxLength = 2048;
constexpr int64_t kMaxTrainingTokens = int64_t{1} << 28;
// Each costs some 200 bytes beside its tokens.
constexpr int64_t kMaxTrainingSequences = 2'000'000;

// It ends with a token that is learned, and its first is not.
struct TrainingSequence {
  std::vector<int32_t> tokens;
  std::vector<bool> learned;  // One a token.

  // The last token is only ever a label.
  int num_rows() const { return static_cast<int>(tokens.size()) - 1; }
  bool operator==(const TrainingSequence&) const = default;
};

// One conversation. It takes several sequences if the template rewrites earlier turns.
using TrainingExample = std::vector<TrainingSequence>;

struct Dataset {
  std::vector<TrainingExample> examples;  // At least one, and none is empty.
  int64_t num_tokens = 0;                 // The rows of all sequences: what an epoch trains on.
  int64_t num_learned_tokens = 0;
  std::vector<std::string> warnings;  // For the user: what was cut short or left out, and where.
};

// The served model's way of turning a conversation into tokens.
struct DatasetFormat {
  const Tokenizer& tokenizer;
  const ChatTemplate& chat_template;
  std::vector<int32_t> end_tokens;
  int max_length = 0;  // In tokens. A longer conversation loses its end.
  int64_t max_sequences = kMaxTrainingSequences;
};

// Throws Error(kInvalidArgument), naming the line, if a row is broken or the template refuses it,
// and also if nothing is left to learn from. Throws Error(kUnavailable) once `stop` is requested.
Dataset LoadDataset(const std::filesystem::path& file, const DatasetFormat& format,
                    const std::stop_token& stop = {});

}  // namespace nibble
