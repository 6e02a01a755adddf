// Gives a conversation to a chat template in the form that templates are written for.
#pragma once

#include "engine/text/chat/chat_template.h"
#include "server/service/request.h"

namespace nibble {

// Throws Error(kInvalidArgument), naming the field, if it is malformed or the template refuses it.
RenderedChat RenderConversation(const ChatTemplate& chat_template,
                                const Conversation& conversation);

}  // namespace nibble
