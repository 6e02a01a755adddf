// Turns a conversation into tokens to train on. Each reply is learned after the very prompt that
// serving makes of the messages before it, and ends with the token that ends a generation. Replies
// share a sequence as far as one prompt continues the last; where a template drops earlier
// reasoning or moves the system message, a new sequence starts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "engine/text/chat/chat_template.h"
#include "engine/text/chat/dialect.h"
#include "engine/training/dataset.h"
#include "engine/training/transcript.h"

namespace nibble::training {

struct EncodedExample {
  TrainingExample sequences;  // Empty if there is nothing to learn.
  bool truncated = false;
};

class ExampleEncoder {
 public:
  // `format` must outlive this.
  explicit ExampleEncoder(const DatasetFormat& format);

  // Throws Error(kInvalidArgument) if the template refuses the conversation.
  EncodedExample Encode(Transcript transcript) const;

 private:
  const Dialect& DialectOf(const Transcript& transcript) const;
  RenderedChat Render(Transcript transcript, bool add_generation_prompt) const;
  RenderedChat RenderReply(const RenderedChat& prompt, const Transcript& answered) const;
  std::vector<int32_t> Tokenize(const RenderedChat& chat) const;
  std::vector<int32_t> TokenizeReply(const RenderedChat& prompt,
                                     const std::vector<int32_t>& prompt_tokens,
                                     const RenderedChat& reply) const;

  const DatasetFormat& format_;
  Dialect with_tools_;
  Dialect without_tools_;
};

}  // namespace nibble::training
