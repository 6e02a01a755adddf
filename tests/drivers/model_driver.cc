// Lets Python tests see what a model's files were read as: `model_driver MODEL [PREFIX]` writes
// named arrays, each as a line "NAME COUNT" and that many floats. With a prefix, it leaves out the
// matrices whose names do not start so.
#include <exception>
#include <iostream>
#include <string>
#include <vector>

#include "engine/model/open_model.h"
#include "kernels/reference/linear.h"

namespace nibble {
namespace {

void WriteFloats(const std::vector<float>& values) {
  std::cout.write(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
}

template <typename T = float>
void WriteArray(const std::string& name, const std::vector<T>& values) {
  std::cout << name << " " << values.size() << "\n";
  WriteFloats({values.begin(), values.end()});
}

void WriteMatrix(const std::string& name, const WeightSource& weights, const std::string& prefix) {
  if (!name.starts_with(prefix)) return;
  std::cout << name << " " << int64_t{weights.rows()} * weights.cols() << "\n";
  for (int row = 0; row < weights.rows(); ++row) WriteFloats(reference::WeightRow(weights, row));
}

void WriteOp(const Op& op, const Program& program, const std::string& prefix) {
  if (const auto* embed = std::get_if<EmbedOp>(&op)) {
    WriteMatrix("model.embed_tokens", *embed->table, prefix);
    WriteArray("embedding_scale", {embed->scale});
  } else if (const auto* norm = std::get_if<NormOp>(&op)) {
    WriteArray("gain", norm->gain);
    WriteArray("epsilon", {norm->epsilon});
  } else if (const auto* linear = std::get_if<LinearOp>(&op)) {
    WriteMatrix(linear->site, *linear->weights, prefix);
    WriteArray("bias", linear->bias);
  } else if (const auto* rotary = std::get_if<RotaryOp>(&op)) {
    WriteArray("frequencies", program.rotary_tables[rotary->table].frequencies);
    WriteArray("amplitude", {program.rotary_tables[rotary->table].amplitude});
  } else if (const auto* attention = std::get_if<AttentionOp>(&op)) {
    const AttentionShape& shape = attention->shape;
    WriteArray<int>("attention",
                    {shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.window});
    WriteArray("attention_scale", {shape.scale});
  } else if (const auto* gated = std::get_if<GatedActivationOp>(&op)) {
    WriteArray<int>("activation", {static_cast<int>(gated->activation)});
  } else if (const auto* logits = std::get_if<LogitsOp>(&op)) {
    WriteMatrix("lm_head", *logits->head, prefix);
  }
}

void WriteModel(const OpenedModel& opened, const std::string& prefix) {
  const Model& model = opened.model;
  for (const Op& op : model.program.ops) WriteOp(op, model.program, prefix);
  WriteArray<int>("sizes", {model.max_context, model.program.vocab_size});
  WriteArray("end_tokens", opened.end_tokens);
  const SamplingDefaults& sampling = model.sampling;
  WriteArray<float>("sampling",
                    {sampling.temperature.value_or(-1), sampling.top_p.value_or(-1),
                     static_cast<float>(sampling.top_k.value_or(-1)), sampling.min_p.value_or(-1),
                     sampling.repetition_penalty.value_or(-1)});
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) {
    std::cerr << "usage: model_driver MODEL [PREFIX]\n";
    return 2;
  }
  std::ios::sync_with_stdio(false);
  nibble::WriteModel(nibble::OpenModel(argv[1]), argc == 3 ? argv[2] : "");
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
