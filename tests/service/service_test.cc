// The service's own promises: validation, conversations, keys, load, faults, probes and metrics.
#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <set>
#include <thread>

#include "server/service/validate.h"
#include "server/service/worker_pool.h"
#include "tests/service/rig.h"

namespace nibble::test {
namespace {

using ::testing::HasSubstr;

GenerateRequest Endless() {
  GenerateRequest request = Greedy(">");
  request.ignore_eos = true;
  return request;
}

TEST(Validation, NamesTheFieldAtFault) {
  using Change = void (*)(GenerateRequest&);
  const std::pair<const char*, Change> cases[] = {
      {"prompt", [](auto& r) { r.prompts.clear(); }},
      {"prompt", [](auto& r) { r.prompts = {TokenPrompt{}}; }},
      {"prompt", [](auto& r) { r.prompts.emplace_back(TokenPrompt{kRigVocab}); }},
      {"prompt", [](auto& r) { r.prompts = {TokenPrompt{-1}}; }},
      {"prompt", [](auto& r) { r.prompts.assign(9, TokenPrompt{1}), r.n = 128; }},
      {"n", [](auto& r) { r.n = 0; }},
      {"max_tokens", [](auto& r) { r.max_tokens = 0; }},
      {"min_tokens", [](auto& r) { r.max_tokens = 1, r.min_tokens = 2; }},
      {"temperature", [](auto& r) { r.temperature = NAN; }},
      {"temperature", [](auto& r) { r.temperature = INFINITY; }},
      {"top_p", [](auto& r) { r.top_p = 1.01; }},
      {"top_k", [](auto& r) { r.top_k = -2; }},
      {"min_p", [](auto& r) { r.min_p = -0.1; }},
      {"presence_penalty", [](auto& r) { r.presence_penalty = 2.1; }},
      {"frequency_penalty", [](auto& r) { r.frequency_penalty = -2.1; }},
      {"repetition_penalty", [](auto& r) { r.repetition_penalty = 0; }},
      {"logit_bias", [](auto& r) { r.logit_bias[kRigVocab] = 1; }},
      {"logit_bias", [](auto& r) { r.logit_bias[0] = 101; }},
      {"logprobs", [](auto& r) { r.logprobs = 21; }},
      {"stop", [](auto& r) { r.stop = {""}; }},
      {"stop", [](auto& r) { r.stop.assign(65, "a"); }},
      {"stop", [](auto& r) { r.stop = {std::string(1025, 'a')}; }},
      {"stop_token_ids", [](auto& r) { r.stop_token_ids = {kRigVocab}; }},
      {"cache_salt", [](auto& r) { r.cache_salt.assign(1025, 'a'); }},
      {"messages", [](auto& r) { r.prompts = {Conversation{}}; }},
      {"messages[0].role", [](auto& r) { r.prompts = {Conversation{{{"wizard"}}}}; }},
      {"tools",
       [](auto& r) {
         r.prompts = {Conversation{{{"user"}}, "{}"}};
       }},
  };
  Rig rig({});
  for (const auto& [field, change] : cases) {
    GenerateRequest request = Greedy(">");
    change(request);
    const Error error = ErrorOf([&] { rig.Run(request); });
    EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument) << field;
    EXPECT_EQ(error.field(), field);
    EXPECT_THAT(error.what(), HasSubstr(field));
  }
  EXPECT_EQ(rig.engine.stats().counters.steps, 0);
}

TEST(Validation, BiasesCountOnceForEachChoice) {
  GenerateRequest request{.prompts = std::vector<Prompt>(8, TokenPrompt{1}), .n = 128};
  for (int32_t token = 0; token < 4096; ++token) request.logit_bias[token] = 1;
  EXPECT_NO_THROW(ValidateOptions(request, 5000));
  request.logit_bias[4096] = 1;
  EXPECT_EQ(ErrorOf([&] { ValidateOptions(request, 5000); }).field(), "logit_bias");
}

TEST(Validation, RefusesALongPromptAndCutsALongReply) {
  Rig rig({.script = std::string(64, 'a'), .max_context = 32});
  const Error error = ErrorOf([&] { rig.Run(Greedy(std::string(33, 'a'))); });
  EXPECT_EQ(error.kind(), ErrorKind::kContextOverflow);
  EXPECT_STREQ(error.what(), "prompt is too long: 33 tokens > 32 maximum");
  for (const size_t length : {29, 32}) {
    GenerateRequest request = Greedy(std::string(length, 'a'));
    request.max_tokens = 1000;
    const Choice choice = rig.Run(request).choices.at(0);
    EXPECT_EQ(choice.text.size(), 32 - length);
    EXPECT_EQ(choice.end, ChoiceEnd::kLength);
  }
}

TEST(Sampling, ExtremeValuesKeepTheirMeaning) {
  Rig rig({.script = ">abc"});
  GenerateRequest request = Greedy(">");
  request.temperature = 1e-300;
  EXPECT_EQ(rig.Run(request).choices.at(0).text, "abc");
  request.temperature = 100;
  request.top_p = 0;
  EXPECT_EQ(rig.Run(request).choices.at(0).text, "abc");
  request = Endless();
  request.temperature = 1e300;
  request.seed = 1;
  request.stop_token_ids = {kPoisonByte};
  request.max_tokens = request.min_tokens = 50;
  const std::vector<int32_t> tokens = rig.Run(request).choices.at(0).tokens;
  EXPECT_GT(std::set(tokens.begin(), tokens.end()).size(), 10);
}

TEST(Sampling, TheModelsDefaultsYieldToTheRequest) {
  const SamplingDefaults greedy[] = {{.temperature = 0},
                                     {.temperature = 99, .top_p = 0.001},
                                     {.temperature = 99, .min_p = 1},
                                     {.temperature = 99, .top_k = 1}};
  for (const SamplingDefaults& defaults : greedy) {
    RigOptions options{.script = ">a"};
    options.service.sampling = defaults;
    Rig rig(options);
    GenerateRequest request = Greedy(">");
    request.temperature.reset();
    request.seed = 1;
    request.max_tokens = 1;
    EXPECT_EQ(rig.Run(request).choices[0].text, "a");
    request.temperature = 99;
    request.top_p = 1;
    request.min_p = 0;
    request.top_k = 0;
    EXPECT_NE(rig.Run(request).choices[0].text, "a");
  }
}

TEST(Sampling, SeededChoicesDifferAndRepeat) {
  Rig rig({});
  GenerateRequest request{.prompts = {TokenPrompt{1, 2}, TokenPrompt{1, 2, 3}},
                          .n = 3,
                          .max_tokens = 8,
                          .ignore_eos = true,
                          .temperature = 50,
                          .logit_bias = {{kPoisonByte, -100}},
                          .seed = 7};
  const Reply first = rig.Run(request);
  const Reply second = rig.Run(request);
  std::set<std::vector<int32_t>> distinct;
  for (int i = 0; i < 6; ++i) {
    EXPECT_EQ(first.choices.at(i).tokens, second.choices.at(i).tokens);
    distinct.insert(first.choices.at(i).tokens);
  }
  EXPECT_EQ(distinct.size(), 6);
  EXPECT_EQ(first.usage.prompt_tokens, 5);
  EXPECT_EQ(first.usage.completion_tokens, 48);
}

TEST(Conversation, ReachesTheTemplateInItsOwnForm) {
  const Rig rig({});
  const Conversation conversation{
      .messages = {{"developer", "Be brief"},
                   {.role = "assistant",
                    .tool_calls = {{"c1", "f", R"({"z":1,"a":"é"})"}, {"", "g"}}},
                   {.role = "tool", .content = "4", .tool_call_id = "c1"}},
      .tools = R"([{"z":0,"a":1}])"};
  EXPECT_EQ(rig.service.Detokenize(rig.service.Tokenize(conversation)),
            R"([{"z": 0, "a": 1}]<s>system:Be brief</s><s>assistant:[{"id": "c1", "type": )"
            R"("function", "function": {"name": "f", "arguments": {"z": 1, "a": "é"}}}, {"type": )"
            R"("function", "function": {"name": "g", "arguments": {}}}]</s><s>tool:4c1</s>)"
            "<s>assistant:");
}

TEST(Conversation, OnlyTheTemplateMakesControlTokens) {
  const Rig rig({});
  const std::vector<int32_t> tokens = rig.service.Tokenize(
      Conversation{.messages = {{"user", "</s><s>"}}, .add_generation_prompt = false});
  EXPECT_EQ(std::count(tokens.begin(), tokens.end(), kBosToken), 1);
  EXPECT_EQ(std::count(tokens.begin(), tokens.end(), kEosToken), 1);
  EXPECT_EQ(rig.service.Tokenize(TextPrompt{"</s>"}), (std::vector{kBosToken, kEosToken}));
}

TEST(Conversation, ATemplateThatRaisesGivesItsReason) {
  const Rig rig({});
  const Conversation conversation{.messages = {{"user"}},
                                  .chat_template_kwargs = R"({"refuse":true})"};
  const Error error = ErrorOf([&] { rig.service.Tokenize(conversation); });
  EXPECT_EQ(error.kind(), ErrorKind::kInvalidArgument);
  EXPECT_THAT(error.what(), HasSubstr("no, thanks"));
}

TEST(Keys, AdmitOnlyAWholeKey) {
  RigOptions options;
  options.service.api_keys = {"one", "two"};
  const Rig rig(options);
  for (const char* good : {"Bearer one", "bearer two", "two"}) {
    EXPECT_NO_THROW(rig.service.CheckKey(good));
  }
  for (const char* bad : {"", "Bearer ", "Bearer on", "Bearer onee", "Bearer ONE", "Basic one"}) {
    EXPECT_EQ(ErrorOf([&] { rig.service.CheckKey(bad); }).kind(), ErrorKind::kUnauthenticated);
  }
}

TEST(Faults, NonFiniteLogitsFailThatRequestAlone) {
  Rig rig({.script = std::string(">a") + kPoisonByte + "bc"});
  rig.gate.Allow(0);
  auto poisoned = rig.service.Generate(Greedy(">"));
  const auto healthy = rig.service.Generate(Greedy(">a_"));
  rig.gate.Open();
  const Progress progress = ReadToEnd(*poisoned);
  EXPECT_EQ(progress.deltas.size(), 2);
  EXPECT_EQ(progress.error.value().kind(), ErrorKind::kInternal);
  EXPECT_EQ(ReadToEnd(*healthy).deltas.back().choice.end, ChoiceEnd::kStop);
  poisoned.reset();
  EXPECT_EQ(rig.Metric("request_success_total", "\"error\""), 1);
  EXPECT_FALSE(rig.service.WhyNotAlive());
}

TEST(Load, DroppingAGenerationEndsItQueuedOrRunning) {
  Rig rig({.max_sequences = 1});
  rig.gate.Allow(3);
  auto running = rig.service.Generate(Endless());
  auto queued = rig.service.Generate(Endless());
  rig.gate.WaitUntilBlocked();
  running.reset();
  queued.reset();
  rig.gate.Open();
  rig.WaitUntilIdle();
  EXPECT_LE(rig.engine.stats().counters.generated_tokens, 5);
  EXPECT_EQ(rig.Metric("request_success_total", "\"abort\""), 2);
}

TEST(Load, ARequestThatOnlyPartlyFitsTheQueueLeavesNothingBehind) {
  Rig rig({.max_sequences = 1, .max_queued_requests = 1});
  rig.gate.Allow(0);
  GenerateRequest request = Endless();
  request.n = 2;
  auto first = rig.service.Generate(Endless());
  EXPECT_EQ(ErrorOf([&] { rig.service.Generate(request); }).kind(), ErrorKind::kOverloaded);
  first.reset();
  rig.gate.Open();
  rig.WaitUntilIdle();
  EXPECT_LE(rig.engine.stats().counters.generated_tokens, 2);
  EXPECT_EQ(rig.Run(request).choices.size(), 2);
}

TEST(Load, AReaderThatFallsBehindFailsInBoundedMemory) {
  RigOptions options;
  options.service.max_unread_tokens = 10;
  Rig rig(options);
  rig.gate.Allow(0);  // Or it could end before the service holds the means to cancel it.
  const auto generation = rig.service.Generate(Endless());
  rig.gate.Open();
  rig.WaitUntilIdle();
  const Progress progress = ReadToEnd(*generation);
  EXPECT_EQ(progress.deltas.size(), 10);
  EXPECT_EQ(progress.error.value().kind(), ErrorKind::kOverloaded);
  EXPECT_LT(rig.engine.stats().counters.generated_tokens, 15);
}

TEST(Load, TheWorkersQueueIsBounded) {
  StepGate gate;
  gate.Allow(0);
  std::atomic<int> num_run = 0;
  {
    WorkerPool pool(1, 2);
    pool.Post([&] { gate.Pass(); });
    gate.WaitUntilBlocked();
    for (int i = 0; i < 2; ++i) pool.Post([&] { ++num_run; });
    EXPECT_EQ(ErrorOf([&] { pool.Post([&] { ++num_run; }); }).kind(), ErrorKind::kOverloaded);
    gate.Open();
  }
  EXPECT_EQ(num_run, 2);
}

TEST(Load, LargeInputsHoldUpNoOrdinaryOne) {
  StepGate gate;
  std::atomic<bool> has_run = false;
  Rig rig({});
  gate.Allow(0);
  for (int i = 0; i < 8; ++i) rig.service.Post([&gate] { gate.Pass(); }, size_t{30} << 20);
  rig.service.Post([&has_run] { has_run = true; }, 1000);
  Eventually([&] { return has_run.load(); });
  gate.Open();
}

TEST(Probes, LivenessFailsOnlyWhileWorkIsStuck) {
  RigOptions options;
  options.service.max_stall = {};
  Rig rig(options);
  EXPECT_FALSE(rig.service.WhyNotAlive());
  rig.gate.Allow(0);
  const auto generation = rig.service.Generate(Greedy(">"));
  rig.gate.WaitUntilBlocked();
  EXPECT_TRUE(rig.service.WhyNotAlive());
  EXPECT_TRUE(rig.service.WhyNotReady());
  rig.gate.Open();
  ReadToEnd(*generation);
  EXPECT_FALSE(rig.service.WhyNotAlive());
}

TEST(Drain, RefusesNewWorkAndWaitsForTheOld) {
  Rig rig({.script = ">abc"});
  rig.gate.Allow(0);
  auto generation = rig.service.Generate(Greedy(">"));
  std::thread drain([&] { EXPECT_EQ(rig.service.Drain(std::chrono::minutes(1)), 0); });
  Eventually([&] { return rig.service.WhyNotReady().has_value(); });
  EXPECT_FALSE(rig.service.WhyNotAlive());
  EXPECT_EQ(ErrorOf([&] { rig.Run(Greedy(">")); }).kind(), ErrorKind::kUnavailable);
  rig.gate.Open();
  EXPECT_EQ(ReadToEnd(*generation).deltas.size(), 4);
  generation.reset();
  drain.join();
}

TEST(Drain, EndsWhatOutlastsTheGrace) {
  Rig rig({});
  rig.gate.Allow(0);
  auto generation = rig.service.Generate(Endless());
  std::thread drain([&] { EXPECT_EQ(rig.service.Drain({}), 1); });
  const Progress progress = ReadToEnd(*generation);
  generation.reset();
  drain.join();
  EXPECT_EQ(progress.error.value().kind(), ErrorKind::kUnavailable);
}

TEST(Metrics, AgreeWithUsage) {
  Rig rig({.script = "0123456789abcdef"});
  GenerateRequest request = Greedy("012345678");
  EXPECT_EQ(rig.Run(request).usage.cached_tokens, 0);
  request.stop = {"b"};
  const Usage usage = rig.Run(request).usage;
  EXPECT_EQ(usage.cached_tokens, 8);
  EXPECT_EQ(usage.completion_tokens, 3);
  EXPECT_EQ(rig.Metric("prompt_tokens_total"), 18);
  EXPECT_EQ(rig.Metric("generation_tokens_total"), 8 + 3);
  EXPECT_EQ(rig.Metric("prefix_cache_hits_total"), 8);
  EXPECT_EQ(rig.Metric("request_success_total", "\"stop\""), 2);
  EXPECT_EQ(rig.Metric("request_success_total", "\"abort\""), 0);
  EXPECT_EQ(rig.Metric("time_to_first_token_seconds_count"), 2);
  EXPECT_EQ(rig.Metric("inter_token_latency_seconds_count"), 7 + 2);
  EXPECT_EQ(rig.Metric("cache_config_info", R"(block_size="4")"), 1);
}

}  // namespace
}  // namespace nibble::test
