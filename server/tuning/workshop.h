// What the work on a job needs of the rest of the server.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace nibble {

class AdapterRegistry;
class ChatTemplate;
class Engine;
class Tokenizer;

// The served model. What it refers to must outlive the tuner.
struct TunableModel {
  Engine& engine;
  const Tokenizer& tokenizer;
  const ChatTemplate& chat_template;
  AdapterRegistry& adapters;
  std::vector<int32_t> end_tokens;
  std::vector<std::string> names;  // At least one.
  std::string source;              // The name or path from which PEFT would load it.
  std::string fingerprint;
};

namespace tuning {

class Store;
class TuningMetrics;

struct Workshop {
  const TunableModel& model;
  Store& store;
  TuningMetrics& metrics;
};

}  // namespace tuning
}  // namespace nibble
