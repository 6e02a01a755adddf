// PEFT folders: what is honoured, what is refused by name, and what we write.
#include "engine/adapters/peft.h"

#include <gtest/gtest.h>
#include <sys/stat.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "engine/base/files.h"
#include "tests/checkpoint/refusal.h"
#include "tests/support/paths.h"
#include "tests/support/random.h"
#include "tests/support/tensor_files.h"

namespace nibble::test {
namespace {

std::vector<LoraSite> SmallSites(const std::string& layers = "model.layers.") {
  std::vector<LoraSite> sites;
  for (const char* layer : {"0", "1"}) {
    sites.push_back({layers + layer + ".self_attn.q_proj", 6, 4});
    sites.push_back({layers + layer + ".mlp.up_proj", 3, 4});
  }
  return sites;
}

StoredTensor Halves(int64_t rows, int64_t cols, const std::string& dtype = "F32") {
  return FloatTensor(dtype, {rows, cols}, std::vector<float>(rows * cols, 0.5F));
}

// Every site at rank 2.
StoredTensors SmallTensors(const std::string& layers = "model.layers.",
                           const std::string& dtype = "F32") {
  StoredTensors tensors;
  for (const LoraSite& site : SmallSites("base_model.model." + layers)) {
    tensors[site.name + ".lora_A.weight"] = Halves(2, site.cols, dtype);
    tensors[site.name + ".lora_B.weight"] = Halves(site.rows, 2, dtype);
  }
  return tensors;
}

class PeftFolder : public testing::Test {
 protected:
  // `settings` are further members of the configuration; of two with one key, the later counts.
  Adapter Read(const std::string& settings = "", int max_rank = 16) const {
    folder_.Write(kPeftConfigFile, R"({"peft_type": "LORA", "r": 2, "lora_alpha": 4)" +
                                       (settings.empty() ? "" : ", " + settings) + "}");
    folder_.Write(kPeftWeightsFile, SafetensorsBytes(tensors_));
    return ReadPeftFolder(folder_.path(), sites_, max_rank);
  }

  // By site; 0 where there is no adapter.
  std::vector<float> Scales(const std::string& settings) const {
    std::vector<float> scales;
    for (const LoraPair& pair : Read(settings).pairs) scales.push_back(pair.rank ? pair.scale : 0);
    return scales;
  }

  testing::AssertionResult Refuses(const std::string& settings, const std::string& words) const {
    return IsRefused([&] { Read(settings); }, words);
  }

  testing::AssertionResult RefusesTensor(const std::string& name, const StoredTensor& tensor,
                                         const std::string& words) {
    tensors_ = SmallTensors();
    tensors_["base_model.model." + name] = tensor;
    return Refuses("", name + " " + words);
  }

  testing::AssertionResult RefusesFolder(const std::string& words) const {
    return IsRefused([&] { ReadPeftFolder(folder_.path(), sites_, 16); }, words);
  }

  TemporaryFolder folder_;
  std::vector<LoraSite> sites_ = SmallSites();
  StoredTensors tensors_ = SmallTensors();
};

TEST_F(PeftFolder, ChoosesModulesAndScalesAsPeftDoes) {
  const float root = 4 / std::sqrt(2.F);
  const std::pair<const char*, std::vector<float>> cases[] = {
      {R"("target_modules": "all-linear", "modules_to_save": [], "use_dora": false)", {2, 2, 2, 2}},
      {R"("use_rslora": true, "init_lora_weights": "gaussian")", {root, root, root, root}},
      {R"("init_lora_weights": "nora")", {2, 2, 2, 2}},
      {R"("target_modules": ["up_proj", "proj", "1.self_attn.q_proj"])", {0, 2, 2, 2}},
      {R"("target_modules": ".*\\.0\\.\\w+\\.q_proj|.*up")", {2, 0, 0, 0}},
      {R"("exclude_modules": ["up_proj"])", {2, 0, 2, 0}},
      {R"("exclude_modules": ".*0.*")", {0, 0, 2, 2}},
      {R"("layers_to_transform": 0)", {2, 2, 0, 0}},
      {R"("layers_to_transform": [], "layers_pattern": "layers")", {2, 2, 2, 2}},
      {R"("layers_to_transform": [1], "target_modules": ["q_proj", "model.layers.0.mlp.up_proj"])",
       {0, 2, 2, 0}},
      {R"("alpha_pattern": {"up_proj": 1, "1.mlp.up_proj": 6, "proj": 9})", {2, 0.5F, 2, 0.5F}},
      {R"("alpha_pattern": {"1.mlp.up_proj": 6, "up_proj": -1})", {2, -0.5F, 2, 3}},
      {R"("r": 7, "rank_pattern": {"^model.*": 2})", {2, 2, 2, 2}},
  };
  for (const auto& [settings, scales] : cases) EXPECT_EQ(Scales(settings), scales) << settings;
}

TEST_F(PeftFolder, TakesEveryFloatTypeAndEveryNameOfTheDecoder) {
  const std::vector<float> want = Read().values;
  EXPECT_EQ(want, std::vector<float>(2 * 2 * (6 + 4 + 3 + 4), 0.5F));
  const std::pair<const char*, const char*> spellings[] = {{"model.layers.", "F16"},
                                                           {"model.language_model.layers.", "BF16"},
                                                           {"language_model.model.layers.", "F32"}};
  for (const auto& [saved_as, dtype] : spellings) {
    tensors_ = SmallTensors(saved_as, dtype);
    tensors_["base_model.model.model.vision_tower.layers.0.q_proj.lora_A.weight"] = Halves(9, 1);
    for (const auto& served_as : spellings) {
      sites_ = SmallSites(served_as.first);
      EXPECT_EQ(Read().values, want);
    }
  }
  EXPECT_EQ(LargestPeftRank(folder_.path()), 2);
}

TEST_F(PeftFolder, RefusesSettingsByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("use_dora": true)", "use_dora is set, and adapters with DoRA"},
      {R"("use_tomorrows_variant": {"size": 1})", "use_tomorrows_variant is set"},
      {R"("modules_to_save": ["lm_head"])", "modules_to_save is set"},
      {R"("lora_bias": true)", "lora_bias is set"},
      {R"("trainable_token_indices": [0])", "trainable_token_indices is set"},
      {R"("alora_invocation_tokens": [5])", "alora_invocation_tokens is set"},
      {R"("layer_replication": [[0, 1]])", "layer_replication is set"},
      {R"("init_lora_weights": "pissa_niter_4")", "init_lora_weights is \"pissa_niter_4\""},
      {R"("peft_type": "IA3")", "peft_type is \"IA3\""},
      {R"("target_modules": ["c_attn"])", "matches no layer"},
      {R"("target_modules": "q_proj")", "matches no layer"},
      {R"("target_modules": "(")", "target_modules is not a valid regular expression"},
      {R"("target_modules": "(.*)*(.*)*(.*)*\\d{9}")", "target_modules takes too long"},
      {R"("target_modules": 3)", "target_modules must be a list"},
      {R"("rank_pattern": [2])", "rank_pattern must be an object"},
      {R"("r": 0)", "r must be an integer"},
      {R"("r": 3)", "has the shape [2, 4]"},
      {R"("lora_alpha": 1e300)", "lora_alpha is too large"},
      {R"("lora_alpha": "16")", "lora_alpha must be a number"},
      {R"("r")", "is not valid JSON"},
  };
  for (const auto& [settings, words] : cases) EXPECT_TRUE(Refuses(settings, words)) << settings;
  EXPECT_TRUE(IsRefused([&] { Read("", 1); }, "has the rank 2, but --max-lora-rank is 1"));
}

TEST_F(PeftFolder, RefusesTensorsByName) {
  const std::string up = "model.layers.1.mlp.up_proj.";
  const StoredTensor some = Halves(2, 4);
  EXPECT_TRUE(RefusesTensor("lm_head.lora_A.weight", some, "changes the embeddings or lm_head"));
  EXPECT_TRUE(RefusesTensor("model.embed_tokens.lora_embedding_A", some, "changes the embeddings"));
  EXPECT_TRUE(RefusesTensor(up + "lora_magnitude_vector", some, "belongs to DoRA"));
  EXPECT_TRUE(RefusesTensor(up + "base_layer.bias", some, "is a bias"));
  EXPECT_TRUE(RefusesTensor("model.norm.weight", some, "is neither"));
  EXPECT_TRUE(RefusesTensor("model.layers.2.mlp.up_proj.lora_A.weight", some, "matches no layer"));
  EXPECT_TRUE(RefusesTensor(up + "lora_B.weight", Halves(2, 3), "has the shape [2, 3]"));
  EXPECT_TRUE(RefusesTensor(up + "lora_A.weight", {"I32", some.shape, some.bytes}, "is I32"));
  for (const float bad : {NAN, INFINITY}) {
    const StoredTensor tensor = FloatTensor("F32", {3, 2}, {0, 0, 0, 0, 0, bad});
    EXPECT_TRUE(RefusesTensor(up + "lora_B.weight", tensor, "has a value that is not finite"));
  }
  tensors_.erase("base_model.model." + up + "lora_B.weight");
  EXPECT_TRUE(Refuses("", "has no lora_B beside it"));
  tensors_ = SmallTensors();
  tensors_.merge(SmallTensors("model.language_model.layers."));
  EXPECT_TRUE(Refuses("", "is for the same layer as"));
}

TEST_F(PeftFolder, SaysWhichFileIsMissing) {
  EXPECT_TRUE(IsRefused([&] { LargestPeftRank(folder_.path() / "none"); }, "is not a folder"));
  EXPECT_TRUE(RefusesFolder("has no adapter_config.json"));
  folder_.Write(kPeftConfigFile, std::string(2 << 20, ' '));
  EXPECT_TRUE(RefusesFolder("over 1 MiB"));
  folder_.Write(kPeftConfigFile, "{}");
  ASSERT_EQ(mkfifo((folder_.path() / kPeftWeightsFile).c_str(), 0600), 0);
  EXPECT_TRUE(RefusesFolder("has no adapter_model.safetensors"));
  folder_.Write("adapter_model.bin", "");
  EXPECT_TRUE(RefusesFolder("adapter_model.bin is a pickle"));
}

TEST_F(PeftFolder, ADamagedFileIsReadOrRefused) {
  Read(R"("target_modules": ".*_proj", "layers_to_transform": [0], "alpha_pattern": {"a": 1})");
  Random random(1);
  int num_refused = 0;
  for (const char* name : {kPeftConfigFile, kPeftWeightsFile}) {
    const std::string sound = ReadTextFile(folder_.path() / name);
    for (int trial = 0; trial < 200; ++trial) {
      std::string bytes = sound;
      bytes[random.Int(0, bytes.size())] = bytes[random.Int(0, bytes.size())];
      folder_.Write(name, bytes);
      try {
        EXPECT_EQ(ReadPeftFolder(folder_.path(), sites_, 16).pairs.size(), sites_.size());
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::kBadModel);
        ++num_refused;
      }
    }
    folder_.Write(name, sound);
  }
  EXPECT_GT(num_refused, 100);
}

TEST_F(PeftFolder, ReadsBackWhatItWrote) {
  Random random(2);
  for (int trial = 0; trial < 30; ++trial) {
    sites_ = SmallSites(trial % 2 == 0 ? "model.layers." : "language_model.model.layers.");
    std::vector<LoraPair> pairs(sites_.size());
    for (LoraPair& pair : pairs) {
      pair.rank = random.Int(&pair == &pairs[trial % 4] ? 1 : 0, 4);
      if (pair.rank > 0) pair.scale = trial % 3 == 0 ? random.Normal() : 16.F / pair.rank;
    }
    Adapter want = LayOutAdapter(sites_, pairs);
    want.values = random.Normals(want.values.size());
    const TemporaryFolder folder;
    WritePeftFolder(folder.path(), want, sites_, "owner/model");
    const Adapter got = ReadPeftFolder(folder.path(), sites_, 3);
    EXPECT_EQ(got.values, want.values);
    for (size_t i = 0; i < sites_.size(); ++i) {
      EXPECT_EQ(got.pairs[i].rank, want.pairs[i].rank);
      EXPECT_EQ(got.pairs[i].scale, want.pairs[i].scale);
    }
  }
}

// vLLM reads neither pattern.
TEST_F(PeftFolder, AnEvenAdapterIsWrittenWithoutPatterns) {
  const std::vector<LoraPair> pairs(sites_.size(), {.rank = 3, .scale = 16.F / 3});
  WritePeftFolder(folder_.path(), LayOutAdapter(sites_, pairs), sites_, "owner/model");
  EXPECT_EQ(ReadJsonFile(folder_.path() / kPeftConfigFile).dump(),
            R"({"base_model_name_or_path":"owner/model","bias":"none","inference_mode":true,)"
            R"("lora_alpha":16,"lora_dropout":0.0,"peft_type":"LORA","r":3,)"
            R"("target_modules":["q_proj","up_proj"],"task_type":"CAUSAL_LM"})");
}

}  // namespace
}  // namespace nibble::test
