// The command that a new server suggests for trying it.
#pragma once

#include <string>

#include "engine/text/chat/chat_template.h"
#include "server/service/service.h"

namespace nibble {

// One line for a POSIX shell: a chat if the template can render one, else a raw completion. It
// names a variable in place of the key.
std::string CurlExample(const std::string& host, int port, bool is_tls,
                        const ServiceOptions& service, const ChatTemplate& chat_template);

}  // namespace nibble
