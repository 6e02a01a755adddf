// Loading a whole folder.
#include "engine/model/model.h"

#include <gmock/gmock.h>

#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"
#include "tests/support/tensor_files.h"

namespace nibble::test {
namespace {

StoredTensor FilledTensor(const std::vector<int64_t>& shape, float value = 1) {
  const size_t count = shape.size() == 1 ? shape[0] : shape[0] * shape[1];
  return FloatTensor("BF16", shape, std::vector<float>(count, value));
}

// A tied Qwen3 model of one layer, which each test changes before it loads it.
class ModelFolder : public testing::Test {
 protected:
  ModelFolder() {
    folder_.Write("config.json",
                  "\xEF\xBB\xBF"
                  R"({"model_type":"qwen3","vocab_size":10,"hidden_size":32,
        "intermediate_size":40,"num_hidden_layers":1,"num_attention_heads":2,"head_dim":64,
        "num_key_value_heads":1,"tie_word_embeddings":true,"eos_token_id":7})");
    const std::map<std::string, std::vector<int64_t>> shapes = {
        {"input_layernorm", {32}},       {"post_attention_layernorm", {32}},
        {"self_attn.q_proj", {128, 32}}, {"self_attn.k_proj", {64, 32}},
        {"self_attn.v_proj", {64, 32}},  {"self_attn.o_proj", {32, 128}},
        {"self_attn.q_norm", {64}},      {"self_attn.k_norm", {64}},
        {"mlp.gate_proj", {40, 32}},     {"mlp.up_proj", {40, 32}},
        {"mlp.down_proj", {32, 40}}};
    for (const auto& [name, shape] : shapes) {
      tensors_["model.layers.0." + name + ".weight"] = FilledTensor(shape);
    }
    tensors_["model.embed_tokens.weight"] = FilledTensor({10, 32});
    tensors_["model.norm.weight"] = FilledTensor({32});
  }

  Model Load(Quantization quantization = Quantization::kNone) const {
    folder_.Write("model.safetensors", SafetensorsBytes(tensors_));
    return LoadModel(folder_.path(), quantization);
  }

  // The final norm goes into the shard of that name; the rest into another.
  Model LoadShards(const std::string& shard) const {
    StoredTensors rest = tensors_;
    rest.erase("model.norm.weight");
    folder_.Write("rest", SafetensorsBytes(rest));
    folder_.Write("model.safetensors.index.json",
                  R"({"weight_map":{"model.embed_tokens.weight":"rest","model.norm.weight":")" +
                      shard + "\"}}");
    return LoadModel(folder_.path(), Quantization::kNone);
  }

  static bool IsTied(const Model& model) {
    return std::get<EmbedOp>(model.program.ops.front()).table ==
           std::get<LogitsOp>(model.program.ops.back()).head;
  }

  TemporaryFolder folder_;
  StoredTensors tensors_;
};

TEST_F(ModelFolder, HasTheOrderThatBackEndsFuse) {
  const char* const names[] = {"embed",  "norm", "linear", "rotary",
                               "attend", "gate", "add",    "logits"};
  std::string order;
  const Model model = Load();
  for (const Op& op : model.program.ops) order += std::string(names[op.index()]) + " ";
  EXPECT_EQ(order,
            "embed norm linear linear linear norm norm rotary attend linear add "
            "norm linear linear gate linear add norm logits ");
}

TEST_F(ModelFolder, Int4KeepsAnEightBitHeadAndOddWidthsPlain) {
  const Model model = Load(Quantization::kInt4);
  EXPECT_TRUE(IsTied(model));
  EXPECT_EQ(std::get<LogitsOp>(model.program.ops.back()).head->format(),
            (WeightFormat{8, 32, false, DType::kF16}));
  for (const Op& op : model.program.ops) {
    if (const auto* linear = std::get_if<LinearOp>(&op)) {
      EXPECT_EQ(linear->weights->format().bits, linear->site.ends_with("down_proj") ? 0 : 4);
    }
  }
  EXPECT_EQ(Load().description, "Qwen3, 1 layers, 0.0167M parameters, bf16");
}

TEST_F(ModelFolder, StopTokensAreTheUnionOfBothFiles) {
  EXPECT_EQ(Load().stop_tokens, std::vector{7});
  folder_.Write("generation_config.json", R"({"eos_token_id":[9,2,9,-1,10]})");
  EXPECT_EQ(Load().stop_tokens, (std::vector{2, 7, 9}));
}

TEST_F(ModelFolder, ATiedMatrixMayBeStoredUnderEitherNameOrBoth) {
  tensors_["lm_head.weight"] = FilledTensor({10, 32}, 2);
  EXPECT_FALSE(IsTied(Load()));
  tensors_["lm_head.weight"] = FilledTensor({10, 32});
  EXPECT_TRUE(IsTied(Load()));
  tensors_.erase("model.embed_tokens.weight");
  EXPECT_TRUE(IsTied(Load()));
}

TEST_F(ModelFolder, OnlyHarmlessExtraTensorsAreAccepted) {
  tensors_["model.layers.0.self_attn.rotary_emb.inv_freq"] = FilledTensor({32});
  EXPECT_NO_THROW(Load());
  tensors_["model.layers.0.self_attn.q_proj.bias"] = FilledTensor({128});
  EXPECT_TRUE(IsRefused([&] { Load(); }, "q_proj.bias is no part of the model"));
}

TEST_F(ModelFolder, NamesABrokenTensor) {
  const std::string name = "model.layers.0.mlp.up_proj.weight";
  tensors_[name] = FilledTensor({32, 40});
  EXPECT_TRUE(IsRefused([&] { Load(); }, name + " has shape [32, 40], but config.json implies"));
  tensors_[name] = {"F8_E4M3", {40, 32}, std::string(1280, 0)};
  EXPECT_TRUE(IsRefused([&] { Load(); }, name + " is F8_E4M3"));
  tensors_.erase(name);
  EXPECT_TRUE(IsRefused([&] { Load(); }, name + " is missing"));
}

TEST_F(ModelFolder, ShardsAreFoundThroughLinksButNotByNamesOutside) {
  const TemporaryFolder blobs;
  const auto blob =
      blobs.Write("blob", SafetensorsBytes({{"model.norm.weight", FilledTensor({32})}}));
  EXPECT_TRUE(IsRefused([&] { LoadShards("link"); }, "link: No such file"));
  std::filesystem::create_symlink(blob, folder_.path() / "link");
  EXPECT_NO_THROW(LoadShards("link"));
  EXPECT_TRUE(IsRefused([&] { LoadShards(blob); }, "outside the model's folder"));
  EXPECT_TRUE(IsRefused([&] { LoadShards(blob.lexically_relative(folder_.path())); },
                        "outside the model's folder"));
}

TEST_F(ModelFolder, ATensorMayBeInOnlyOneShard) {
  folder_.Write("all", SafetensorsBytes(tensors_));
  EXPECT_TRUE(IsRefused([&] { LoadShards("all"); }, "is in another shard too"));
}

}  // namespace
}  // namespace nibble::test
