// Serves real HTTP and gRPC on loopback over a model that recites a script, so that tests can run
// the official clients against replies of their choosing. tests/e2e/scripted.py starts it.
//
//   scripted_server FOLDER [--impatient]
//
// FOLDER has a tokenizer and a chat template, and script.txt, which is read at every step. Every
// reply is that text and then the end token, as far as its grammar and limits allow. While it has
// a file named hold, steps wait; once it has one named fault, they fail as a broken device does.
// --impatient cuts the timeouts of gRPC to a fraction of a second.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "engine/base/files.h"
#include "engine/engine.h"
#include "engine/text/chat/chat_template.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "kernels/reference/sampling.h"
#include "server/cli/lifetime.h"
#include "server/cli/stop_signal.h"
#include "server/grpc/grpc_server.h"
#include "server/http/http_server.h"
#include "server/service/log.h"
#include "server/service/service.h"

namespace nibble {
namespace {

class RecitingBackend final : public Backend {
 public:
  RecitingBackend(const Tokenizer& tokenizer, std::filesystem::path script_file)
      : tokenizer_(tokenizer),
        script_file_(std::move(script_file)),
        num_said_(static_cast<size_t>(info_.num_pages) * info_.page_size),
        background_(tokenizer.vocab_size()) {
    // Where a grammar forbids the script, these bring the reply to an end.
    for (int32_t token = 0; token < tokenizer.vocab_size(); ++token) {
      const std::string_view bytes = tokenizer.TokenBytes(token);
      if (bytes == "\"" || bytes == "}" || bytes == "]") background_[token] = 10;
    }
    background_[tokenizer.eos_id().value_or(0)] = 20;
  }

  // A broken device may never let go of what it holds.
  ~RecitingBackend() override {
    while (is_broken_) pause();
  }

  const BackendInfo& info() const override { return info_; }

  void Forward(const StepPlan& plan) override {
    while (IsTold("hold")) std::this_thread::sleep_for(std::chrono::milliseconds(5));
    is_broken_ = IsTold("fault");
    if (is_broken_) throw std::runtime_error("an illegal memory access was encountered");
    script_places_.clear();
    for (const AttentionChunk& chunk : plan.chunks) {
      const auto num_said = [&](int position) -> size_t& {
        const int page = plan.page_tables[0][chunk.first_table_entry + position / info_.page_size];
        return num_said_[page * info_.page_size + position % info_.page_size];
      };
      for (int row = 0; row < chunk.num_rows; ++row) {
        const int position = chunk.num_keys - chunk.num_rows + row;
        num_said(position) = 0;
        const std::vector<int32_t>& wanted = plan.logit_rows;
        if (!std::binary_search(wanted.begin(), wanted.end(), chunk.first_row + row)) continue;
        script_places_.push_back(position == 0 ? 0 : num_said(position - 1));
        num_said(position) = script_places_.back() + 1;
      }
    }
  }

  void Sample(const SamplePlan& plan) override {
    const std::vector<int32_t> script =
        tokenizer_.Encode(ReadTextFile(script_file_), /*add_special_tokens=*/false);
    results_.clear();
    for (size_t i = 0; i < plan.rows.size(); ++i) {
      std::vector<float> logits = background_;
      const size_t place = script_places_[i];
      logits[place < script.size() ? script[place] : tokenizer_.eos_id().value_or(0)] = 60;
      results_.push_back(reference::Sample(logits, plan.rows[i], plan.adjustments, plan.masks));
    }
  }

  std::span<const SampleResult> Collect() override { return results_; }
  void ReadLogits(int /*index*/, std::span<float> /*out*/) override {}

 private:
  bool IsTold(const char* name) const {
    return std::filesystem::exists(script_file_.parent_path() / name);
  }

  const BackendInfo info_{.device = "scripted",
                          .page_size = 16,
                          .num_pages = 8192,
                          .max_context = 32768,
                          .max_sequences = 8,
                          .max_step_tokens = 4096,
                          .max_logit_rows = 64};
  const Tokenizer& tokenizer_;
  const std::filesystem::path script_file_;
  // In place of keys, by slot: how much of the script is out once that position has been sampled.
  std::vector<size_t> num_said_;
  std::vector<float> background_;
  std::vector<size_t> script_places_;  // By logit row.
  std::vector<SampleResult> results_;
  bool is_broken_ = false;
};

void ServeScript(const std::filesystem::path& folder, bool is_impatient) {
  SetUpLog(LogFormat::kText, /*logs_requests=*/true);
  const Tokenizer tokenizer = Tokenizer::FromFolder(folder);
  const ChatTemplate chat_template = ChatTemplate::Load(folder);
  Engine engine(std::make_unique<RecitingBackend>(tokenizer, folder / "script.txt"), {0},
                tokenizer.vocab_size(), {});
  Service service(engine, tokenizer, chat_template,
                  {.model_names = {"scripted"}, .end_tokens = {tokenizer.eos_id().value_or(0)}});
  GrpcOptions grpc_options{.port = 0};
  if (is_impatient) {
    grpc_options.read_timeout = grpc_options.write_timeout = std::chrono::milliseconds(500);
    grpc_options.ping_interval = std::chrono::milliseconds(100);
  }
  ExitOnStopSignal();
  DeferStopSignal();
  const GrpcServer grpc(service, grpc_options);
  const HttpServer http(service, {.port = 0});
  std::fprintf(stderr, "HTTP on http://127.0.0.1:%d, gRPC on 127.0.0.1:%d\n", http.port(),
               grpc.port());
  ServeUntilStopped(service, engine, /*tuner=*/nullptr, {.grace = std::chrono::seconds(60)});
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  try {
    nibble::ServeScript(argc > 1 ? argv[1] : ".",
                        argc > 2 && std::string(argv[2]) == "--impatient");
    return 0;
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}
