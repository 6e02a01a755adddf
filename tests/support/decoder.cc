#include "tests/support/decoder.h"

#include <cmath>
#include <string>

#include "tests/support/random.h"
#include "tests/support/weights.h"

namespace nibble::test {

Program RandomDecoder(const DecoderShape& shape) {
  enum : ValueId { kSum, kNormed, kDelta, kQueries, kKeys, kValues, kMixed, kGate, kUp, kActive };
  const AttentionShape& heads = shape.attention;
  const int q_width = heads.num_heads * heads.head_dim;
  const int kv_width = heads.num_kv_heads * heads.head_dim;
  Program program = {.value_widths = {shape.hidden, shape.hidden, shape.hidden, q_width, kv_width,
                                      kv_width, q_width, shape.mlp, shape.mlp, shape.mlp},
                     .rotary_tables = {{}},
                     .cache_windows = {heads.window},
                     .vocab_size = shape.vocab};
  for (int i = 0; i < heads.head_dim; i += 2) {
    program.rotary_tables[0].frequencies.push_back(std::pow(1e4, -1.0 * i / heads.head_dim));
  }

  Random random(1);
  std::vector<Op>& ops = program.ops;
  const auto norm = [&](ValueId in, ValueId out, int size) {
    std::vector<float> gain = random.Normals(size, 0.2F);
    for (float& value : gain) value += 1;
    ops.emplace_back(NormOp{in, out, gain, 1e-5F});
  };
  const auto linear = [&](ValueId in, ValueId out) {
    const int rows = program.value_widths[out];
    const Weights weights = std::make_shared<RandomWeights>(rows, program.value_widths[in],
                                                            shape.format, random.Bits());
    const std::string site = "linear" + std::to_string(ops.size());
    ops.emplace_back(
        LinearOp{site, in, out, weights, random.Normals(shape.has_biases ? rows : 0, 0.2F)});
  };

  const Weights table =
      std::make_shared<RandomWeights>(shape.vocab, shape.hidden, shape.head_format, random.Bits());
  ops.emplace_back(EmbedOp{table, kSum});
  for (int layer = 0; layer < shape.layers; ++layer) {
    norm(kSum, kNormed, shape.hidden);
    for (const ValueId out : {kQueries, kKeys, kValues}) linear(kNormed, out);
    if (shape.norms_heads) {
      for (const ValueId value : {kQueries, kKeys}) norm(value, value, heads.head_dim);
    }
    ops.emplace_back(RotaryOp{kQueries, kKeys, 0});
    ops.emplace_back(AttentionOp{kQueries, kKeys, kValues, kMixed, heads, 0});
    linear(kMixed, kDelta);
    ops.emplace_back(AddOp{kSum, kDelta});
    norm(kSum, kNormed, shape.hidden);
    for (const ValueId out : {kGate, kUp}) linear(kNormed, out);
    ops.emplace_back(GatedActivationOp{kGate, kUp, kActive, Activation::kSilu});
    linear(kActive, kDelta);
    ops.emplace_back(AddOp{kSum, kDelta});
  }
  norm(kSum, kNormed, shape.hidden);
  ops.emplace_back(LogitsOp{kNormed, table});
  return program;
}

}  // namespace nibble::test
