// The files of assets/, which are compiled into the program: the chat page and the API's
// description.
#pragma once

#include <string_view>

#include "server/http/wire/message.h"

namespace nibble::http {

// Throws Error(kNotFound).
Response AssetResponse(std::string_view name);

}  // namespace nibble::http
