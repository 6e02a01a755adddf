// A real service and engine over a model that recites a script. Its tokens are single bytes, so
// every character and stop string is split at every place.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>

#include "engine/engine.h"
#include "engine/text/chat/chat_template.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "server/service/service.h"
#include "tests/support/byte_tokenizer.h"

namespace nibble::test {

constexpr int32_t kPaddingRow = 258;  // The model has it, and the tokenizer does not.
constexpr int kRigVocab = 259;
constexpr char kPoisonByte = '\a';        // The logits after it are NaN.
constexpr char kImpossibleByte = '\x7f';  // Its logit is -infinity.

// Holds the engine's thread back.
class StepGate {
 public:
  void Allow(int64_t steps);  // From now on, this many.
  void Open();
  void Pass();
  void WaitUntilBlocked();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t steps_left_ = INT64_MAX;
  bool blocked_ = false;
};

struct RigOptions {
  // Byte `i` is by far the likeliest token at position `i`, whatever the prompt; then comes </s>.
  std::string script;
  int max_context = 256;
  int max_sequences = 4;
  int max_queued_requests = 16;
  ServiceOptions service = {.model_names = {"toy", "owner/toy"}, .end_tokens = {kEosToken}};
};

struct Rig {
  explicit Rig(const RigOptions& options);
  ~Rig();

  Reply Run(const GenerateRequest& request);
  void WaitUntilIdle() const;
  // The value of the first series `vllm:name` whose line holds `label`.
  double Metric(const std::string& name, const std::string& label = "") const;

  StepGate gate;
  const Tokenizer tokenizer;  // Adds <s> to a text when special tokens are asked for.
  // "<s>role:content</s>" for each message, and then "<s>assistant:".
  const ChatTemplate chat_template;
  Engine engine;
  Service service;
};

// A greedy request whose tokens are exactly the bytes of `prompt`.
GenerateRequest Greedy(const std::string& prompt);

// Everything up to the end, taken only when the generation says that there is more.
Progress ReadToEnd(Generation& generation);

// Fails the test if `condition` has not come true in a minute.
void Eventually(const std::function<bool()>& condition);

// What `action` throws; if nothing, the test fails.
Error ErrorOf(const std::function<void()>& action);

}  // namespace nibble::test
