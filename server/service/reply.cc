#include "server/service/reply.h"

#include <iterator>

namespace nibble {

void Reply::Append(Delta delta) {
  Choice& piece = delta.choice;
  while (std::ssize(choices) <= piece.index) {
    choices.push_back({.index = static_cast<int>(choices.size())});
  }
  Choice& whole = choices[piece.index];
  whole.text += piece.text;
  whole.tokens.insert(whole.tokens.end(), piece.tokens.begin(), piece.tokens.end());
  whole.scores.insert(whole.scores.end(), std::make_move_iterator(piece.scores.begin()),
                      std::make_move_iterator(piece.scores.end()));
  whole.end = piece.end;
  usage = delta.usage;
}

}  // namespace nibble
