// Tells base models apart, so that an adapter is only ever put on the weights that it was made for.
#pragma once

#include <filesystem>
#include <string>

namespace nibble::tuning {

// A digest of the values in the first row of every linear layer, as the model's files hold them. So
// it depends on no name, path or flag, and costs a page a layer. State folders keep it, and so its
// definition can never change. `model` is as for LoadModel.
std::string FingerprintOf(const std::filesystem::path& model);

}  // namespace nibble::tuning
