#include "engine/model/config.h"

#include <gmock/gmock.h>

#include <cmath>
#include <map>
#include <sstream>
#include <tuple>
#include <utility>

#include "engine/base/files.h"
#include "engine/model/model.h"
#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

ModelConfig ConfigOf(const std::string& type, const std::string& members) {
  const std::string text = R"({"model_type":")" + type + "\"," + members + "}";
  return ReadModelConfig(JsonNode::Parse(text, "config.json"));
}

std::vector<int> WindowsOf(const std::string& type, const std::string& members) {
  std::vector<int> windows;
  for (const LayerConfig& layer : ConfigOf(type, R"("num_hidden_layers":3,)" + members).layers) {
    windows.push_back(layer.window);
  }
  return windows;
}

std::string Summarize(const ModelConfig& config) {
  const LayerConfig& last = config.layers.back();
  std::ostringstream out;
  out << config.family << " " << config.layers.size() << "x" << config.hidden_size << "x"
      << config.mlp_size << " heads " << config.num_heads << "/" << config.num_kv_heads << "x"
      << config.head_dim << " vocab " << config.vocab_size << " context " << config.max_context
      << " base " << last.rotary.base << "/" << last.rotary.factor << " window " << last.window
      << (config.tied_head ? " tied" : "") << (config.qkv_bias ? " bias" : "")
      << (config.trained_type == DType::kF16 ? " fp16" : "");
  return out.str();
}

TEST(Config, HasTheDefaultsOfTransformers) {
  const std::pair<std::string, std::string> cases[] = {
      {"llama",
       "Llama 32x4096x11008 heads 32/32x128 vocab 32000 context 2048 base 10000/1 window 0"},
      {"mistral",
       "Mistral 32x4096x14336 heads 32/8x128 vocab 32000 context 131072 base 10000/1 window 4096"},
      {"phi3", "Phi-3 32x3072x8192 heads 32/32x96 vocab 32064 context 4096 base 10000/1 window 0"},
      {"qwen2",
       "Qwen2 32x4096x22016 heads 32/32x128 vocab 151936 context 32768 base 10000/1 window 0 "
       "bias"}};
  for (const auto& [type, summary] : cases) {
    EXPECT_EQ(Summarize(ConfigOf(type, R"("unknown":1)")), summary);
  }
  EXPECT_EQ(ConfigOf("qwen3", R"("hidden_size":1024)").head_dim, 128);
  EXPECT_EQ(ConfigOf("llama", R"("hidden_size":2048,"head_dim":null)").head_dim, 64);
  EXPECT_EQ(ConfigOf("llama", R"("dtype":"float16")").trained_type, DType::kF16);
}

TEST(Config, ReadsEverySpellingOfRotarySettings) {
  const RotaryConfig want{
      .turned_cols = 128, .base = 500, .scaling = RotaryConfig::Scaling::kLinear, .factor = 4};
  for (
      const char* members : {
          R"("rope_theta":500,"rope_scaling":{"type":"linear","factor":4})",
          R"("rope_theta":500.0,"rope_scaling":{"rope_type":"linear","factor":4.0})",
          R"("rope_scaling":null,"rope_parameters":{"rope_type":"linear","factor":4,"rope_theta":500})",
          R"("rope_theta":500,"rope_parameters":{"full_attention":{"type":"linear","factor":4}})",
      }) {
    EXPECT_EQ(ConfigOf("llama", members).layers[0].rotary, want) << members;
  }
  const ModelConfig mixed = ConfigOf("qwen3", R"("use_sliding_window":true,"rope_parameters":
      {"full_attention":{"rope_theta":7},"sliding_attention":{"rope_theta":9}})");
  EXPECT_EQ(mixed.layers[27].rotary.base, 7);
  EXPECT_EQ(mixed.layers[28].rotary.base, 9);
}

// The figures are those of transformers: the attention factor and the frequency of pair 30.
TEST(Config, YarnHasTheOptionsOfTransformers) {
  const std::tuple<std::string, double, double> cases[] = {
      {"", 1.138629, 0.001064361},
      {R"(,"truncate":false)", 1.138629, 0.001079238},
      {R"(,"beta_fast":16,"beta_slow":2,"attention_factor":1.5)", 1.5, 0.001119947},
      {R"(,"mscale":2,"mscale_all_dim":1)", 1.121751, 0.001064361}};
  for (const auto& [options, attention_factor, frequency] : cases) {
    const ModelConfig config = ConfigOf(
        "qwen2", R"("rope_theta":1e6,"rope_scaling":{"type":"yarn","factor":4)" + options + "}");
    const RotaryConfig& rotary = config.layers[0].rotary;
    EXPECT_NEAR(rotary.attention_factor, attention_factor, 1e-6) << options;
    EXPECT_NEAR(RotaryFrequencies(rotary)[30] / frequency, 1, 1e-5) << options;
    EXPECT_EQ(config.max_context, 4 * 32768);
  }
}

TEST(Config, LongRopeChoosesItsFactorsByTheServedContext) {
  const JsonNode json = JsonNode::Parse(R"({"model_type":"phi3","head_dim":2,
      "max_position_embeddings":64,"original_max_position_embeddings":8,
      "rope_scaling":{"type":"su","short_factor":[2],"long_factor":[4]}})",
                                        "config.json");
  for (const auto& [context, frequency] : {std::pair{8, 0.5F}, {9, 0.25F}, {0, 0.25F}}) {
    const RotaryConfig rotary = ReadModelConfig(json, context).layers[0].rotary;
    EXPECT_EQ(RotaryFrequencies(rotary), std::vector{frequency});
    EXPECT_DOUBLE_EQ(rotary.attention_factor, std::sqrt(2));
  }
}

TEST(Config, KnowsWhichLayersSlide) {
  using Windows = std::vector<int>;
  const std::string window = R"("sliding_window":8,"max_window_layers":1)";
  const std::string used = R"(,"use_sliding_window":true)";
  const std::string types =
      R"(,"layer_types":["sliding_attention","full_attention","sliding_attention"])";
  EXPECT_EQ(WindowsOf("llama", window), (Windows{0, 0, 0}));
  EXPECT_EQ(WindowsOf("mistral", window), (Windows{8, 8, 8}));
  EXPECT_EQ(WindowsOf("mistral", R"("sliding_window":null)"), (Windows{0, 0, 0}));
  EXPECT_EQ(WindowsOf("mistral", window + types), (Windows{8, 0, 8}));
  EXPECT_EQ(WindowsOf("qwen2", window), (Windows{0, 0, 0}));
  EXPECT_EQ(WindowsOf("qwen2", window + used), (Windows{0, 8, 8}));
  EXPECT_EQ(WindowsOf("qwen3", window + used + types), (Windows{8, 0, 8}));
  EXPECT_EQ(WindowsOf("gemma3_text", window), (Windows{8, 8, 8}));
  EXPECT_EQ(WindowsOf("gemma3_text", window + R"(,"sliding_window_pattern":3)"),
            (Windows{8, 8, 0}));
  EXPECT_EQ(WindowsOf("gemma3_text", window + types), (Windows{8, 0, 8}));
}

TEST(Config, GemmaNeverComputesInFp16ByDefault) {
  const auto type_of = [](const std::string& model_type) {
    const TemporaryFolder folder;
    folder.Write("config.json", R"({"dtype":"float16","model_type":")" + model_type + "\"}");
    return OutlineModel(folder.path(), Quantization::kNone).program.trained_type;
  };
  EXPECT_EQ(type_of("gemma3_text"), DType::kBF16);
  EXPECT_EQ(type_of("gemma3"), DType::kBF16);
  EXPECT_EQ(type_of("llama"), DType::kF16);
}

TEST(Config, NamesWhatItCannotServeOfGemmaAndPhi) {
  const std::tuple<std::string, std::string, std::string> cases[] = {
      {"gemma3_text", R"("attn_logit_softcapping":50.0)", "attn_logit_softcapping is set"},
      {"gemma3_text", R"("use_bidirectional_attention":true)", "use_bidirectional_attention"},
      {"gemma3_text", R"("hidden_activation":"gelu")", "hidden_activation is \"gelu\""},
      {"gemma3_text", R"("sliding_window":null)", "sliding_window is null"},
      {"gemma3_text", R"("sliding_window_pattern":0)", "sliding_window_pattern must be"},
      {"gemma3_text", R"("query_pre_attn_scalar":0)", "query_pre_attn_scalar must be"},
      {"gemma3_text", R"("rope_parameters":{"rope_theta":5})", "rope_parameters must hold"},
      {"gemma3_text", R"("rope_scaling":{"full_attention":{}})", "rope_scaling is nested"},
      {"gemma3", R"("text_config":{"final_logit_softcapping":30})", "text_config.final_logit_soft"},
      {"gemma3", R"("text_config":{"model_type":"gemma2"})", "text_config.model_type is \"gemma2"},
      {"gemma3", R"("text_config":[])", "text_config must be an object"},
      {"gemma3", R"("architectures":["Gemma3ForSequenceClassification"])", "SequenceClass"},
      {"gemma3n", R"("text_config":{})", "\"gemma3n\", which is not supported"},
      {"", R"("text_config":{})", "\"\", which is not supported"},
      {"phi3", R"("partial_rotary_factor":1.5)", "partial_rotary_factor must be at most 1"},
      {"phi3", R"("partial_rotary_factor":0.01)", "partial_rotary_factor turns 0 columns"},
      {"phi3", R"("head_dim":6,"partial_rotary_factor":0.5)", "turns 3 columns"}};
  for (const auto& refused : cases) {
    EXPECT_TRUE(IsRefused([&] { ConfigOf(std::get<0>(refused), std::get<1>(refused)); },
                          std::get<2>(refused)));
  }
}

TEST(Config, NamesWhatItCannotServe) {
  const std::pair<std::string, std::string> cases[] = {
      {R"("architectures":["LlamaForSequenceClassification"])", "LlamaForSequenceClassification"},
      {R"("rope_scaling":{"type":"yarn","beta_fast":0.5})", "beta_fast must not be less"},
      {R"("rope_scaling":{"type":"longrope","short_factor":[1]})", "must have 64 entries"},
      {R"("rope_parameters":{"rope_type":"dynamic"})", "rope_parameters.rope_type is \"dynamic\""},
      {R"("rope_scaling":{"type":"linear"})", "rope_scaling.factor is missing"},
      {R"("rope_theta":0)", "rope_theta must be a positive number"},
      {R"("partial_rotary_factor":0.5)", "partial_rotary_factor"},
      {R"("rope_interleaved":true)", "rope_interleaved"},
      {R"("hidden_act":"relu")", "hidden_act is \"relu\""},
      {R"("hidden_size":"4096")", "hidden_size must be an integer"},
      {R"("num_hidden_layers":1000000000)", "num_hidden_layers must be an integer from 1"},
      {R"("num_attention_heads":0)", "num_attention_heads"},
      {R"("num_key_value_heads":5)", "num_key_value_heads must divide"},
      {R"("head_dim":65)", "head_dim comes to 65"},
      {R"("layer_types":["full_attention"])", "layer_types must have"},
      {R"("num_hidden_layers":1,"layer_types":["linear_attention"])", "linear_attention"},
      {R"("num_hidden_layers":1,"layer_types":["sliding_attention"])", "no sliding window"}};
  for (const auto& refused : cases) {
    EXPECT_TRUE(IsRefused([&] { ConfigOf("llama", refused.first); }, refused.second));
  }
}

TEST(Config, RealFilesAreReadRight) {
  const auto real = RealFilesFolder();
  if (!real) GTEST_SKIP() << "NIBBLE_TEST_REAL_FILES is not set";
  const std::map<std::string, std::string> summaries = {
      {"Llama-2-7b-chat-hf",
       "Llama 32x4096x11008 heads 32/32x128 vocab 32000 context 4096 base 10000/1 window 0 fp16"},
      {"Llama-3.1-70B-Instruct",
       "Llama 80x8192x28672 heads 64/8x128 vocab 128256 context 131072 base 500000/8 window 0"},
      {"Llama-3.2-3B-Instruct",
       "Llama 28x3072x8192 heads 24/8x128 vocab 128256 context 131072 base 500000/32 window 0 "
       "tied"},
      {"Mistral-7B-Instruct-v0.3",
       "Mistral 32x4096x14336 heads 32/8x128 vocab 32768 context 32768 base 1e+06/1 window 0"},
      {"Mistral-7B-v0.1",
       "Mistral 32x4096x14336 heads 32/8x128 vocab 32000 context 32768 base 10000/1 window 4096"},
      {"Qwen2.5-0.5B",
       "Qwen2 24x896x4864 heads 14/2x64 vocab 151936 context 32768 base 1e+06/1 window 0 tied "
       "bias"},
      {"Qwen2.5-7B-Instruct",
       "Qwen2 28x3584x18944 heads 28/4x128 vocab 152064 context 32768 base 1e+06/1 window 0 bias"},
      {"Qwen3-0.6B",
       "Qwen3 28x1024x3072 heads 16/8x128 vocab 151936 context 40960 base 1e+06/1 window 0 tied"},
      {"Qwen3-4B",
       "Qwen3 36x2560x9728 heads 32/8x128 vocab 151936 context 40960 base 1e+06/1 window 0 tied"},
      {"Phi-3-mini-4k-instruct",
       "Phi-3 32x3072x8192 heads 32/32x96 vocab 32064 context 4096 base 10000/1 window 2047"},
      {"Phi-3-mini-128k-instruct",
       "Phi-3 32x3072x8192 heads 32/32x96 vocab 32064 context 131072 base 10000/32 window 262144"},
      {"Phi-4-mini-instruct",
       "Phi-3 32x3072x8192 heads 24/8x128 vocab 200064 context 131072 base 10000/32 window 262144 "
       "tied"},
      {"gemma-3-1b-it",
       "Gemma 3 26x1152x6912 heads 4/1x256 vocab 262144 context 32768 base 10000/1 window 512 "
       "tied"},
      {"gemma-3-4b-it",
       "Gemma 3 34x2560x10240 heads 8/4x256 vocab 262208 context 131072 base 10000/1 window 1024 "
       "tied"},
      {"Qwen3-4B-AWQ",
       "Qwen3 36x2560x9728 heads 32/8x128 vocab 151936 context 40960 base 1e+06/1 window 0 tied "
       "fp16"},
      {"Llama-2-7B-GPTQ",
       "Llama 32x4096x11008 heads 32/32x128 vocab 32000 context 4096 base 10000/1 window 0 fp16"},
      {"Qwen3-32B-quantized.w4a16",
       "Qwen3 64x5120x25600 heads 64/8x128 vocab 151936 context 40960 base 1e+06/1 window 0"}};
  for (const auto& [name, summary] : summaries) {
    const auto path = *real / "configs" / (name + ".config.json");
    EXPECT_EQ(Summarize(ReadModelConfig(JsonNode::ReadFile(path))), summary);
    // The quantization settings pass too: the load gets as far as the weights.
    const TemporaryFolder folder;
    folder.Write("config.json", ReadTextFile(path));
    EXPECT_TRUE(IsRefused([&] { LoadModel(folder.path(), Quantization::kNone); },
                          "has neither model.safetensors"));
  }
}

TEST(Config, ARealFp8FileIsRefusedByName) {
  const auto real = RealFilesFolder();
  if (!real) GTEST_SKIP() << "NIBBLE_TEST_REAL_FILES is not set";
  const TemporaryFolder folder;
  folder.Write("config.json", ReadTextFile(*real / "configs" / "Qwen3-0.6B-FP8.config.json"));
  EXPECT_TRUE(IsRefused([&] { LoadModel(folder.path(), Quantization::kNone); },
                        R"("fp8", which is not supported)"));
}

}  // namespace
}  // namespace nibble::test
