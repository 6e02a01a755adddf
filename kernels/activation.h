// The activations that a gated MLP may use.
#pragma once

namespace nibble {

enum class Activation { kSilu, kGeluTanh };

}  // namespace nibble
