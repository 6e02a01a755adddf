// Reads a JSON Schema. A value is described by all the schemas that hold for it at once, so `$ref`,
// `allOf` and the neighbours of a union need no merging: each keyword is asked of all of them.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/text/grammar/machine.h"

namespace nibble::grammar {

using SchemaJson = nlohmann::ordered_json;
using SchemaNodes = std::vector<const SchemaJson*>;

// Sets of JSON types.
using Types = unsigned;
constexpr Types kNullType = 1;
constexpr Types kBooleanType = 2;
constexpr Types kIntegerType = 4;
constexpr Types kFractionType = 8;
constexpr Types kStringType = 16;
constexpr Types kArrayType = 32;
constexpr Types kObjectType = 64;
constexpr Types kNumberTypes = kIntegerType | kFractionType;
constexpr Types kAllTypes = 127;

Types TypeOf(const SchemaJson& value);

// The schemas that a value must fit.
struct Description {
  Types types = kAllTypes;
  Types mentioned = 0;           // The types that its keywords speak of.
  SchemaNodes parts;             // The schemas that have such a keyword, `enum` or `const`.
  SchemaNodes unions;            // Lists of branches, of which none has been chosen yet.
  SchemaNodes exclusive_unions;  // Those that ever came from `oneOf`.
  SchemaNodes tags;              // The names of discriminators, which are required.
  SchemaNodes visited;

  // Where no `type` is given, only the types that the schema speaks of are written.
  Types TypesToWrite() const { return types == kAllTypes && mentioned != 0 ? mentioned : types; }
};

// Its methods throw Error for a keyword that is malformed or cannot be enforced.
class SchemaReader {
 public:
  SchemaReader(std::string_view text, bool lenient, Budget& budget);

  // Throws, unless the reader is lenient.
  void CannotEnforce(const std::string& message) const;

  const SchemaJson& root() const { return root_; }
  void Add(const SchemaJson& schema, Description& description, int depth = 0);
  // One description for each branch of the last union.
  std::vector<Description> Branches(const Description& description);

  const SchemaJson* Find(const SchemaJson& object, const std::string& key);
  SchemaNodes All(const Description& description, const std::string& keyword);
  Counts CountsOf(const Description& description, const std::string& min, const std::string& max);
  // The values that `enum` and `const` leave, if there is either.
  std::optional<SchemaNodes> Listed(const Description& description);

  std::vector<std::string> Required(const Description& description);
  // The names in `properties`, then the other required ones.
  std::vector<std::string> Names(const Description& description);
  bool WritesOtherNames(const Description& description);
  Description Property(const Description& description, const std::string& name);
  int NumFirstItems(const Description& description);
  Description Item(const Description& description, int index);

 private:
  bool CheckKeywords(const SchemaJson& schema, Description& description);
  const SchemaJson& Resolve(const std::string& reference);
  void KeepAmong(const SchemaNodes& others, SchemaNodes& values);
  const SchemaJson* FirstItems(const SchemaJson& schema);

  bool lenient_;
  Budget& budget_;
  SchemaJson root_;
};

}  // namespace nibble::grammar
