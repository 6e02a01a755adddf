#include "server/service/reply.h"

#include <iterator>
#include <utility>

namespace nibble {

void Reply::Append(Delta delta) {
  Choice& piece = delta.choice;
  while (std::ssize(choices) <= piece.index) {
    choices.push_back({.index = static_cast<int>(choices.size())});
  }
  Choice& whole = choices[piece.index];
  whole.reasoning += piece.reasoning;
  whole.text += piece.text;
  for (CallPiece& call : piece.calls) {
    if (call.index < std::ssize(whole.calls)) {
      whole.calls[call.index].arguments += call.arguments;
    } else {
      whole.calls.push_back(std::move(call));
    }
  }
  whole.tokens.insert(whole.tokens.end(), piece.tokens.begin(), piece.tokens.end());
  whole.scores.insert(whole.scores.end(), std::make_move_iterator(piece.scores.begin()),
                      std::make_move_iterator(piece.scores.end()));
  whole.end = piece.end;
  whole.stop_string = std::move(piece.stop_string);
  usage = delta.usage;
}

}  // namespace nibble
