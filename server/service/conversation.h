// Gives a conversation to a chat template in the form that the template is written for.
#pragma once

#include "engine/text/chat/chat_template.h"
#include "engine/text/chat/dialect.h"
#include "server/service/reply_shape.h"
#include "server/service/request.h"

namespace nibble {

struct ChatPrompt {
  RenderedChat rendered;
  Thinking thinking = Thinking::kNever;
};

class ConversationRenderer {
 public:
  explicit ConversationRenderer(const ChatTemplate& chat_template);

  // Throws Error(kInvalidArgument), naming the field, if it is malformed or the template refuses
  // it.
  ChatPrompt Render(const Conversation& conversation) const;

  const Dialect& dialect(bool has_tools) const { return has_tools ? with_tools_ : without_tools_; }

 private:
  ChatTemplate template_;
  Dialect with_tools_;
  Dialect without_tools_;
};

}  // namespace nibble
