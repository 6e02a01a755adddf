// The routes that load and unload adapters while the server runs, with vLLM's bodies and replies.
#pragma once

#include <memory>

#include "server/http/routes.h"

namespace nibble::http {

std::unique_ptr<Responder> AnswerLoadAdapter(const Call& call);
std::unique_ptr<Responder> AnswerUnloadAdapter(const Call& call);

}  // namespace nibble::http
