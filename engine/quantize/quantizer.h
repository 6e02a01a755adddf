// Makes a 4-bit checkpoint of a plain one, a few matrices at a time, on the CPU.
#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <vector>

#include "engine/evaluate/text_windows.h"
#include "engine/model/program.h"

namespace nibble {

struct QuantizeOptions {
  int group_size = 32;
  std::vector<TokenWindow> calibration;  // Without any, weights are rounded to the nearest level.
  int threads = 0;                       // 0: the cores that the process may use.
  std::function<void(double share_done)> progress;  // Optional.
  const std::atomic<bool>* stop = nullptr;          // Optional. Setting it makes the work throw.
};

// Throws Error, saying why, if the program's matrices cannot be quantized in groups of this size.
void CheckQuantizable(const Program& program, int group_size);

// `program` is what the folder `source` loads as, without quantization. The folder `destination`
// appears whole, or after an Error not at all; see StagedFolder. The result does not depend on the
// number of threads.
void QuantizeModel(const std::filesystem::path& source, const Program& program,
                   const std::filesystem::path& destination, const QuantizeOptions& options);

}  // namespace nibble
