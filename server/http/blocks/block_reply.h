// OpenAI's Responses API and Anthropic's Messages API both give a reply as a list of blocks, each
// opened, filled and closed in turn. This cuts a generation into blocks; a writer spells them.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "server/http/responses.h"
#include "server/service/generation.h"

namespace nibble::http {

struct Block {
  enum class Kind { kReasoning, kText, kCall };
  enum class State { kOpen, kWhole, kCutShort };

  Kind kind = Kind::kText;
  State state = State::kOpen;
  std::string call_id;
  std::string tool_name;
  std::string text;  // Of a call, its arguments.
};

// A reply so far.
struct BlockReply {
  std::string id;
  std::string model;
  std::vector<Block> blocks;
  Usage usage;
  ChoiceEnd end = ChoiceEnd::kStop;
  std::string stop_string;
};

// One API's spelling. The methods with `out` append a stream's events; those about a block mean the
// reply's last.
class BlockWriter {
 public:
  virtual ~BlockWriter() = default;

  virtual Dialect dialect() const = 0;
  virtual std::string Whole(const BlockReply& reply) const = 0;

  virtual void Begin(const BlockReply& reply, std::string& out) = 0;  // Before usage is known.
  virtual void KeepAlive(const BlockReply& reply, std::string& out) = 0;
  virtual void OpenBlock(const BlockReply& reply, std::string& out) = 0;
  virtual void ExtendBlock(const BlockReply& reply, std::string_view piece, std::string& out) = 0;
  virtual void CloseBlock(const BlockReply& reply, std::string& out) = 0;
  virtual void End(const BlockReply& reply, std::string& out) = 0;
  virtual void Fail(const BlockReply& reply, const Error& error, std::string& out) = 0;
};

// The generation must have one choice.
std::unique_ptr<Responder> RespondInBlocks(std::unique_ptr<Generation> generation,
                                           std::unique_ptr<BlockWriter> writer, bool stream);

}  // namespace nibble::http
