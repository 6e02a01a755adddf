#include "tests/service/rig.h"

#include <gtest/gtest.h>
#include <spdlog/spdlog.h>

#include <cmath>
#include <sstream>
#include <thread>

#include "kernels/reference/sampling.h"
#include "tests/support/paths.h"

namespace nibble::test {
namespace {

constexpr auto kPatience = std::chrono::minutes(1);

class ScriptedBackend final : public Backend {
 public:
  ScriptedBackend(const RigOptions& options, StepGate& gate)
      : script_(options.script),
        gate_(gate),
        info_{.page_size = 4,
              .num_pages = options.max_context * options.max_sequences / 4,
              .max_context = options.max_context,
              .max_sequences = options.max_sequences,
              .max_step_tokens = 16,
              .max_logit_rows = 16} {}

  const BackendInfo& info() const override { return info_; }

  void Forward(const StepPlan& plan) override {
    gate_.Pass();
    std::vector<size_t> positions;
    for (const AttentionChunk& chunk : plan.chunks) {
      for (int left = chunk.num_rows; left > 0; --left) positions.push_back(chunk.num_keys - left);
    }
    logits_.clear();
    for (const int32_t row : plan.logit_rows) {
      std::vector<float>& logits = logits_.emplace_back(kRigVocab);
      const size_t next = positions[row] + 1;
      logits[next < script_.size() ? static_cast<uint8_t>(script_[next]) : kEosToken] = 10;
      logits[kImpossibleByte] = plan.tokens[row] == kPoisonByte ? NAN : -INFINITY;
    }
  }

  void Sample(const SamplePlan& plan) override {
    results_.clear();
    for (size_t i = 0; i < plan.rows.size(); ++i) {
      results_.push_back(reference::Sample(logits_[i], plan.rows[i], plan.adjustments, plan.masks));
    }
  }

  std::span<const SampleResult> Collect() override { return results_; }
  void ReadLogits(int /*index*/, std::span<float> /*out*/) override {}

 private:
  const std::string script_;
  StepGate& gate_;
  const BackendInfo info_;
  std::vector<std::vector<float>> logits_;
  std::vector<SampleResult> results_;
};

ChatTemplate MakeToyTemplate() {
  const TemporaryFolder folder;
  folder.Write("chat_template.jinja",
               "{% if refuse %}{{ raise_exception('no, thanks') }}{% endif %}"
               "{% if tools %}{{ tools | tojson }}{% endif %}"
               "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}{{ m.tool_call_id }}"
               "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endfor %}"
               "{% if add_generation_prompt %}<s>assistant:{% endif %}");
  return ChatTemplate::Load(folder.path());
}

}  // namespace

void StepGate::Allow(int64_t steps) {
  const std::lock_guard lock(mutex_);
  steps_left_ = steps;
  changed_.notify_all();
}

void StepGate::Open() { Allow(INT64_MAX); }

void StepGate::Pass() {
  std::unique_lock lock(mutex_);
  blocked_ = true;
  changed_.notify_all();
  changed_.wait(lock, [this] { return steps_left_ > 0; });
  blocked_ = false;
  --steps_left_;
}

void StepGate::WaitUntilBlocked() {
  std::unique_lock lock(mutex_);
  ASSERT_TRUE(changed_.wait_for(lock, kPatience, [this] { return blocked_ && steps_left_ == 0; }));
}

Rig::Rig(const RigOptions& options)
    : tokenizer(MakeByteTokenizer()),
      chat_template(MakeToyTemplate()),
      engine(std::make_unique<ScriptedBackend>(options, gate), {0}, kRigVocab,
             {.max_queued_requests = options.max_queued_requests}),
      service(engine, tokenizer, chat_template, options.service) {
  spdlog::set_level(spdlog::level::warn);
}

Rig::~Rig() { gate.Open(); }

Reply Rig::Run(const GenerateRequest& request) {
  Progress progress = ReadToEnd(*service.Generate(request));
  if (progress.error) throw Error(*progress.error);
  Reply reply;
  for (Delta& delta : progress.deltas) reply.Append(std::move(delta));
  return reply;
}

void Rig::WaitUntilIdle() const {
  Eventually([this] {
    const EngineStats stats = engine.stats();
    return stats.num_running + stats.num_waiting == 0 && stats.kv_usage == 0;
  });
}

double Rig::Metric(const std::string& name, const std::string& label) const {
  std::istringstream lines(service.MetricsText());
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("vllm:" + name + "{") && line.find(label) != std::string::npos) {
      return std::stod(line.substr(line.rfind(' ')));
    }
  }
  return NAN;
}

GenerateRequest Greedy(const std::string& prompt) {
  return {.prompts = {TextPrompt{prompt, /*add_special_tokens=*/false}}, .temperature = 0};
}

Progress ReadToEnd(Generation& generation) {
  struct Wakes {
    std::mutex mutex;
    std::condition_variable changed;
    int count = 0;
  };
  const auto wakes = std::make_shared<Wakes>();
  generation.Watch([wakes] {
    const std::lock_guard lock(wakes->mutex);
    EXPECT_EQ(++wakes->count, 1) << "woken twice without a Take";
    wakes->changed.notify_one();
  });
  Progress all;
  while (!all.done) {
    std::unique_lock lock(wakes->mutex);
    if (!wakes->changed.wait_for(lock, kPatience, [&] { return wakes->count > 0; })) {
      throw Error(ErrorKind::kInternal, "the generation never woke its reader");
    }
    wakes->count = 0;
    lock.unlock();
    Progress progress = generation.Take();
    all.deltas.insert(all.deltas.end(), progress.deltas.begin(), progress.deltas.end());
    all.done = progress.done;
    all.error = progress.error;
  }
  return all;
}

void Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  while (!condition()) {
    ASSERT_TRUE(std::chrono::steady_clock::now() < deadline) << "it never came true";
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

Error ErrorOf(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  ADD_FAILURE() << "nothing was thrown";
  return {ErrorKind::kInternal, "nothing was thrown"};
}

}  // namespace nibble::test
