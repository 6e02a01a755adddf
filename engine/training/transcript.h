// Reads a row of training data, in any of the common layouts, as the conversation that a client
// would send.
#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>

namespace nibble::training {

constexpr size_t kMaxRowMessages = 1000;

// In the form that AdaptConversation takes, but every assistant's message also has "weight": true
// or false, for whether it is to be learned.
struct Transcript {
  nlohmann::ordered_json messages = nlohmann::ordered_json::array();
  nlohmann::ordered_json tools = nlohmann::ordered_json::array();
  nlohmann::ordered_json variables = nlohmann::ordered_json::object();
};

// `row` is an object. Throws Error(kInvalidArgument), naming the key at fault.
Transcript ReadTranscript(const nlohmann::ordered_json& row);

}  // namespace nibble::training
