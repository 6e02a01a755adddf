// The back end for NVIDIA GPUs, from sm_80 on.
#pragma once

#include "engine/backend/backend.h"

namespace nibble {

std::optional<std::string> WhyNoCudaDevice();

std::unique_ptr<Backend> MakeCudaBackend(const Program& program, const BackendOptions& options);

}  // namespace nibble
