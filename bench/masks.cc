// Times grammars on a real vocabulary: `bench_masks FOLDER`, with the folder of a tokenizer. Each
// case writes a document twice, token by token, and so first without any cached mask and then with.
#include <algorithm>
#include <cstdio>
#include <ctime>
#include <exception>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

#include "engine/text/grammar/compiler.h"
#include "engine/text/tokenizer/tokenizer.h"
#include "kernels/sampling.h"

namespace nibble {
namespace {

struct MaskCase {
  const char* name;
  Constraint constraint;
  std::string reply;
};

constexpr const char* kOrderSchema = R"({
  "type": "object", "required": ["id", "placed", "customer", "items"],
  "properties": {
    "id": {"type": "string", "format": "uuid"},
    "placed": {"type": "string", "format": "date-time"},
    "customer": {"type": "object", "required": ["name"], "properties": {
      "name": {"type": "string", "maxLength": 60}, "email": {"type": "string", "format": "email"}}},
    "items": {"type": "array", "maxItems": 1000, "items": {"$ref": "#/$defs/Item"}},
    "note": {"anyOf": [{"type": "string", "maxLength": 100000}, {"type": "null"}]}},
  "$defs": {"Item": {"type": "object", "required": ["title", "count", "price"], "properties": {
    "title": {"type": "string"}, "count": {"type": "integer", "minimum": 1, "maximum": 99},
    "price": {"type": "number", "exclusiveMinimum": 0}, "size": {"enum": ["S", "M", "L"]}}}}})";

constexpr const char* kOrder = R"({
  "id": "3f2c9a1e-7b64-4d0a-9c55-e1f0b2a8d317",
  "placed": "2024-02-29T13:05:59Z",
  "customer": {"name": "A. N. Other", "email": "orders@example.com"},
  "items": [
    {"title": "Woollen socks, knitted by hand", "count": 12, "price": 8.5, "size": "M"},
    {"title": "A teapot with \"crackle\" glaze, 急須", "count": 1, "price": 41.25},
    {"title": "Loose green tea from the first harvest", "count": 3, "price": 12}
  ],
  "note": "Please leave the parcel with the neighbours if nobody answers the door."
})";

std::vector<MaskCase> MaskCases() {
  const std::string prose =
      "The order has three items, and each needs a title, a count and a price.";
  const Constraint order = Constraint::Schema(kOrderSchema);
  return {
      {"Any object", Constraint::JsonObject(), kOrder},
      {"An order's schema", order, kOrder},
      {"Reasoning, then that", Constraint::Until({{Constraint::Marker("</think>"), order}}),
       prose + "</think>" + kOrder},
      {"A pattern, [^\\n]{1,100}", Constraint::Regex("[^\\n]{1,100}"), prose},
  };
}

// Of this thread's processor time, so that other work on the machine does not count.
double ThreadMicroseconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return 1e6 * static_cast<double>(time.tv_sec) + 1e-3 * static_cast<double>(time.tv_nsec);
}

void PrintPass(const Grammar& grammar, const std::vector<int32_t>& tokens) {
  const std::unique_ptr<GrammarCursor> cursor = grammar.Start();
  std::vector<double> times;
  for (const int32_t token : tokens) {
    const double start = ThreadMicroseconds();
    if ((cursor->Mask()->words[token / 32] & MaskBit(token)) == 0) {
      throw std::runtime_error("a valid reply is not allowed");
    }
    cursor->Advance(token);
    times.push_back(ThreadMicroseconds() - start);
  }
  if (!cursor->Mask()->may_end) throw std::runtime_error("a whole reply may not end");
  std::printf(" %.1f | %.0f |",
              std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size()),
              *std::max_element(times.begin(), times.end()));
}

void BenchMasks(const Tokenizer& tokenizer) {
  const GrammarCompiler compiler(tokenizer, tokenizer.vocab_size());
  double start = ThreadMicroseconds();
  compiler.Compile(Constraint::Text("first"));
  std::printf("%d tokens, arranged in %.0f ms\n\n", tokenizer.vocab_size(),
              (ThreadMicroseconds() - start) / 1e3);
  std::puts("| Constraint | Compiling, ms | First, µs a token | Slowest | Again | Slowest |");
  std::puts("|---|---:|---:|---:|---:|---:|");
  for (const MaskCase& each : MaskCases()) {
    start = ThreadMicroseconds();
    const std::shared_ptr<const Grammar> grammar = compiler.Compile(each.constraint);
    std::printf("| %s | %.1f |", each.name, (ThreadMicroseconds() - start) / 1e3);
    const std::vector<int32_t> tokens = tokenizer.Encode(each.reply, /*add_special_tokens=*/false);
    PrintPass(*grammar, tokens);
    PrintPass(*grammar, tokens);
    std::puts("");
  }
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::runtime_error("usage: bench_masks FOLDER");
    nibble::BenchMasks(nibble::Tokenizer::FromFolder(argv[1]));
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
