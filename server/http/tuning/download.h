// Sends a file of any size in bounded memory, without reading it on a connection's thread.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "server/http/routes.h"

namespace nibble::http {

// Opens it now, so that it arrives whole even if it is deleted meanwhile. `filename` is any text.
std::unique_ptr<Responder> Download(const Call& call, const std::filesystem::path& path,
                                    std::string_view filename);

}  // namespace nibble::http
