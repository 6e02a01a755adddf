// `nibble chat`: a conversation in the terminal. Replies go to standard output, and all else to
// standard error.
#include <spdlog/fmt/fmt.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <utility>

#include "server/cli/client_flags.h"
#include "server/cli/commands.h"
#include "server/cli/terminal.h"
#include "server/grpc/chat_client.h"
#include "server/grpc/grpc_server.h"
#include "server/http/json_text.h"

namespace nibble {
namespace {

struct ChatFlags {
  std::string address = fmt::format("127.0.0.1:{}", GrpcOptions().port);
  ClientAccess access;
  std::string system;
  ChatSettings settings;
};

std::atomic<bool> reply_is_wanted = false;

// Ctrl-C stops the reply if there is one, and the program if not.
void StopReplyOnInterrupt() {
  struct sigaction action = {};
  action.sa_handler = [](int number) {
    if (!reply_is_wanted.exchange(false)) _exit(128 + number);
  };
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
}

void PrintAside(std::string_view text) {
  const char* const no_color = std::getenv("NO_COLOR");
  const bool dim = isatty(STDERR_FILENO) != 0 && (no_color == nullptr || *no_color == '\0');
  std::cerr << (dim ? "\x1b[2m" + Harmless(text) + "\x1b[0m" : Harmless(text));
}

// Prints one reply as it comes, and then how fast it came.
class ReplyPrinter {
 public:
  void Take(const Delta& delta) {
    last_time_ = Clock::now();
    if (first_tokens_ == 0) {
      first_time_ = last_time_;
      first_tokens_ = delta.usage.completion_tokens;
    }
    usage_ = delta.usage;
    end_ = delta.choice.end;
    if (!delta.choice.reasoning.empty()) {
      PrintAside(delta.choice.reasoning);
      is_reasoning_ = true;
    }
    if (delta.choice.text.empty()) return;
    if (std::exchange(is_reasoning_, false)) std::cerr << "\n\n";
    std::cout << Harmless(delta.choice.text) << std::flush;
    text_ += delta.choice.text;
  }

  void Finish() const {
    if (usage_.completion_tokens == 0) return;
    std::cout << '\n' << std::flush;
    std::string line = fmt::format("[{} tokens", usage_.completion_tokens);
    // The first token ends the prompt's work, so the rate is that of the others.
    if (const int64_t later = usage_.completion_tokens - first_tokens_; later > 0) {
      line += fmt::format(", {:.1f} tokens/s", later / Seconds(last_time_ - first_time_).count());
    }
    line += fmt::format(", first after {:.2f} s", Seconds(first_time_ - start_time_).count());
    if (end_ != ChoiceEnd::kStop) line += end_ ? ", cut at the limit" : ", stopped";
    PrintAside(line + "]\n");
  }

  const std::string& text() const { return text_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  const Clock::time_point start_time_ = Clock::now();
  Clock::time_point first_time_;
  Clock::time_point last_time_;
  int64_t first_tokens_ = 0;
  Usage usage_;
  std::optional<ChoiceEnd> end_;
  bool is_reasoning_ = false;
  std::string text_;
};

// A question joins the history together with its answer, or not at all.
void Ask(ChatClient& client, const ChatSettings& settings, const std::string& question,
         std::vector<ChatMessage>& history) {
  if (!http::IsUtf8(question)) throw Error(ErrorKind::kInvalidArgument, "the message is not UTF-8");
  std::vector<ChatMessage> messages = history;
  messages.push_back({.role = "user", .content = question});
  ReplyPrinter printer;
  reply_is_wanted = true;
  client.Stream(
      messages, settings, [&printer](const Delta& delta) { printer.Take(delta); },
      [] { return !reply_is_wanted; });
  printer.Finish();
  if (printer.text().empty()) return;
  messages.push_back({.role = "assistant", .content = printer.text()});
  history = std::move(messages);
}

void Chat(const ChatFlags& flags) {
  ChatClient client(flags.address, flags.access);
  const std::string served = client.FindModel();
  const bool interactive = isatty(STDIN_FILENO) != 0;
  if (interactive) {
    PrintAside((flags.settings.model.empty() ? served : flags.settings.model) +
               ". Ctrl-C stops a reply, /clear starts anew and Ctrl-D leaves.\n");
  }
  std::vector<ChatMessage> opening;
  if (!flags.system.empty()) opening.push_back({.role = "system", .content = flags.system});
  std::vector<ChatMessage> history = opening;
  StopReplyOnInterrupt();
  for (MessageReader reader;; reply_is_wanted = false) {
    if (interactive) std::cerr << "\n> ";
    const std::optional<std::string> message = reader.Next();
    if (!message || message == "/exit") break;
    try {
      if (message == "/clear") {
        history = opening;
      } else if (!message->empty()) {
        Ask(client, flags.settings, *message, history);
      }
    } catch (const Error& error) {
      if (!interactive) throw;
      std::cerr << "\nnibble: " << Harmless(error.what()) << '\n';
    }
  }
  if (interactive) std::cerr << '\n';
}

}  // namespace

void AddChatCommand(CLI::App& program) {
  const auto flags = std::make_shared<ChatFlags>();
  ChatSettings& settings = flags->settings;
  CLI::App& command = *program.add_subcommand("chat", "Talk to a running server");
  command.add_option("--grpc", flags->address, "The server's gRPC address")
      ->type_name("HOST:PORT")
      ->capture_default_str();
  AddClientFlags(command, flags->access);
  command.add_option("--model", settings.model, "By default, the first that it serves");
  command.add_option("--system", flags->system, "A system message");
  command.add_option("--max-tokens", settings.max_tokens,
                     "For each reply; by default, up to the context");
  command.add_option("--temperature", settings.temperature, "0 is greedy; by default, the model's");
  command.add_option("--seed", settings.seed, "Makes replies repeatable");
  command.callback([flags] { Chat(*flags); });
}

}  // namespace nibble
