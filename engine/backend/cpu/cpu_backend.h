// The back end that runs a program on the host's cores. A row's result is bit-identical whatever
// the batch, the chunking or the number of threads.
#pragma once

#include <memory>

#include "engine/backend/backend.h"

namespace nibble {

std::unique_ptr<Backend> MakeCpuBackend(const Program& program, const BackendOptions& options);

}  // namespace nibble
