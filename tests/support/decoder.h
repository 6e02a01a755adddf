// A decoder's program with seeded weights, made without a checkpoint.
#pragma once

#include "engine/model/program.h"

namespace nibble::test {

struct DecoderShape {
  int layers = 0;
  int hidden = 0;
  int mlp = 0;
  int vocab = 0;
  AttentionShape attention;
  WeightFormat format;
  WeightFormat head_format;  // The head is tied to the embedding table.
  bool has_biases = false;
  bool norms_heads = false;
};

Program RandomDecoder(const DecoderShape& shape);

}  // namespace nibble::test
