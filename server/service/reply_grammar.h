// The grammar of a whole reply: its reasoning, and then tool calls or text of the format asked for.
#pragma once

#include <memory>
#include <vector>

#include "engine/text/grammar/compiler.h"
#include "server/service/callable_tools.h"
#include "server/service/reply_shape.h"
#include "server/service/request.h"

namespace nibble {

// Null if there are neither tools nor a format. Throws Error(kInvalidArgument) if the format or a
// strict tool's schema cannot be enforced; any other tool is then held to less.
std::shared_ptr<const Grammar> CompileReplyGrammar(const GrammarCompiler& compiler,
                                                   const ReplyShape& shape,
                                                   const std::vector<CallableTool>& tools,
                                                   const OutputFormat& format);

}  // namespace nibble
