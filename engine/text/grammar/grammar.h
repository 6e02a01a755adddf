// A compiled constraint, as the engine sees it: which tokens may come next.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace nibble {

struct TokenMask {
  // Laid out as kernels/sampling.h says. Stop tokens belong to a request, so the engine adds them.
  std::vector<uint32_t> words;
  bool may_end = false;  // What has been written is a whole reply.
};

// One reply's place in a grammar. One thread at a time may use it.
class GrammarCursor {
 public:
  virtual ~GrammarCursor() = default;

  // These two throw Error if the token is not allowed, or the limit on work is passed.
  virtual void Advance(int32_t token) = 0;
  virtual std::shared_ptr<const TokenMask> Mask() = 0;
};

// Any number of requests and threads may share one.
class Grammar {
 public:
  virtual ~Grammar() = default;

  // Takes no time to speak of. The grammar must outlive the cursor.
  virtual std::unique_ptr<GrammarCursor> Start() const = 0;
};

}  // namespace nibble
