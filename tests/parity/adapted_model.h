// A seeded model with two seeded adapters, and what make_adapters.py took from PEFT for them.
#pragma once

#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include "engine/backend/trainer.h"
#include "engine/served_adapter.h"
#include "tests/parity/seeded_model.h"

namespace nibble::parity {

using AdaptedCase = std::tuple<Target, SeededCase>;

std::vector<SeededCase> AllAdaptedModels();
// Such as "cpu_qwen3_int4".
std::string AdaptedCaseName(const testing::TestParamInfo<AdaptedCase>& info);

struct SeededAdapter {
  std::shared_ptr<const ServedAdapter> served;
  std::vector<float> logprobs;  // As Reference::logprobs.
};

struct LabeledSequence {
  std::vector<int32_t> tokens;
  std::vector<int32_t> labels;
  PassResult result;
};

// The adapters come through ReadPeftFolder, from configurations that PEFT wrote.
struct AdaptedModel : SeededModel {
  AdaptedModel(const Target& target, const SeededCase& seeded);

  std::vector<LoraSite> sites;
  SeededAdapter trained;
  SeededAdapter other;
  std::vector<LabeledSequence> sequences;
  std::vector<float> gradients;  // Of the sequences' summed loss, laid out as `trained`'s values.
};

}  // namespace nibble::parity
