#include "engine/text/grammar/schema.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "engine/text/grammar/formats.h"
#include "engine/text/grammar/schema_reader.h"

namespace nibble::grammar {
namespace {

// Shows, where it can, that nothing written for one description fits another. Then `oneOf` is
// `anyOf`.
class Separator {
 public:
  Separator(SchemaReader& reader, Budget& budget) : reader_(reader), budget_(budget) {}

  bool Excludes(const Description& written, const Description& other, int depth = 0) {
    budget_.Spend(16);
    if (depth > kMaxDepth) return false;
    if ((written.types & other.types) == 0) return true;
    if (!written.unions.empty() || !other.unions.empty()) return SplitUnion(written, other, depth);
    if (const std::optional<SchemaNodes> values = reader_.Listed(written)) {
      return ExcludesValues(*values, other);
    }
    const Types shared = written.TypesToWrite() & TypesThatFit(other);
    return shared == 0 || (shared == kObjectType && ExcludesObject(written, other, depth));
  }

 private:
  static constexpr int kMaxDepth = 5;
  static constexpr size_t kComparedBytesPerStep = 256;

  Types TypesThatFit(const Description& description) {
    const std::optional<SchemaNodes> values = reader_.Listed(description);
    if (!values) return description.types;
    Types types = 0;
    for (const SchemaJson* value : *values) types |= TypeOf(*value);
    return types;
  }

  bool SplitUnion(const Description& written, const Description& other, int depth) {
    const bool splits_written = !written.unions.empty();
    const std::vector<Description> branches = reader_.Branches(splits_written ? written : other);
    return std::all_of(branches.begin(), branches.end(), [&](const Description& branch) {
      return splits_written ? Excludes(branch, other, depth + 1)
                            : Excludes(written, branch, depth + 1);
    });
  }

  bool ExcludesValues(const SchemaNodes& values, const Description& other) {
    const std::optional<SchemaNodes> others = reader_.Listed(other);
    return std::none_of(values.begin(), values.end(), [&](const SchemaJson* value) {
      if ((TypeOf(*value) & other.types) == 0) return false;
      if (!others || value->is_structured()) return true;
      const size_t bytes = value->is_string() ? value->get_ref<const std::string&>().size() : 0;
      budget_.Spend(others->size() * (1 + bytes / kComparedBytesPerStep));
      return std::any_of(others->begin(), others->end(),
                         [&](const SchemaJson* each) { return *each == *value; });
    });
  }

  bool ExcludesObject(const Description& written, const Description& other, int depth) {
    const auto differs = [&](const std::string& name) {
      return Excludes(reader_.Property(written, name), reader_.Property(other, name), depth + 1);
    };
    const std::vector<std::string> present = reader_.Required(written);
    if (std::any_of(present.begin(), present.end(), differs)) return true;
    const std::vector<std::string> list = reader_.Names(written);
    const std::set<std::string_view> names(list.begin(), list.end());
    const bool is_closed = !reader_.WritesOtherNames(written);
    const std::vector<std::string> wanted = reader_.Required(other);
    return std::any_of(wanted.begin(), wanted.end(), [&](const std::string& name) {
      return (is_closed && !names.contains(name)) || differs(name);
    });
  }

  SchemaReader& reader_;
  Budget& budget_;
};

class SchemaLowering {
 public:
  SchemaLowering(std::string_view text, bool lenient, Terms& terms, JsonSyntax& syntax)
      : terms_(terms), syntax_(syntax), reader_(text, lenient, terms.budget()) {}

  TermId Lower() {
    try {
      Description root;
      reader_.Add(reader_.root(), root);
      const TermId term = Value(root);
      if (term == kNothing) Refuse("no value that could be written fits the schema");
      if (has_rules_ && !terms_.EveryRuleCanFinish()) {
        Refuse("a `$ref` leads back to itself with no way to end");
      }
      return term;
    } catch (const Error& error) {
      if (path_.empty()) throw;
      Refuse(error.what() + (" (in the property " + Quoted(path_.substr(1)) + ")"));
    }
  }

 private:
  struct Lowered {
    std::optional<TermId> term;
    TermId rule = kNothing;  // Stands for it while it is being made.
  };

  TermId Value(const Description& value) {
    const auto [entry, is_new] =
        lowered_.try_emplace({value.types, value.parts, value.unions, value.tags});
    Lowered& lowered = entry->second;
    if (is_new) {
      lowered.term = Union(value);
      if (lowered.rule != kNothing) terms_.Define(lowered.rule, *lowered.term);
    } else if (!lowered.term && lowered.rule == kNothing) {
      lowered.rule = terms_.NewRule();
      has_rules_ = true;
    }
    return lowered.term.value_or(lowered.rule);
  }

  TermId Union(const Description& value) {
    if (value.types == 0) return kNothing;
    if (++depth_ > kMaxReferenceDepth) {
      Refuse("the schema, with its `$ref`s followed, nests more than " +
             std::to_string(kMaxReferenceDepth) + " levels");
    }
    std::vector<TermId> choices;
    if (value.unions.empty()) {
      const std::optional<SchemaNodes> listed = reader_.Listed(value);
      choices.push_back(listed ? Enumeration(value, *listed) : Typed(value, value.TypesToWrite()));
    } else {
      const std::vector<Description> branches = reader_.Branches(value);
      const SchemaNodes& exclusive = value.exclusive_unions;
      if (std::count(exclusive.begin(), exclusive.end(), value.unions.back()) > 0) {
        RequireSeparate(branches);
      }
      for (const Description& branch : branches) choices.push_back(Union(branch));
    }
    --depth_;
    return terms_.AnyOf(choices);
  }

  // The usual way to give each of many values a title, which is too long a list to try in pairs.
  bool AreDistinctConstants(const std::vector<Description>& branches) {
    const auto less = [](const SchemaJson* a, const SchemaJson* b) { return *a < *b; };
    std::set<const SchemaJson*, decltype(less)> seen(less);
    const auto is_new = [&](const SchemaJson* value) {
      return value->is_primitive() && seen.insert(value).second;
    };
    return std::all_of(branches.begin(), branches.end(), [&](const Description& branch) {
      const std::optional<SchemaNodes> values = reader_.Listed(branch);
      return values && std::all_of(values->begin(), values->end(), is_new);
    });
  }

  void RequireSeparate(const std::vector<Description>& branches) {
    if (AreDistinctConstants(branches)) return;
    Separator separator(reader_, terms_.budget());
    for (const Description& written : branches) {
      for (const Description& other : branches) {
        if (&written == &other || separator.Excludes(written, other)) continue;
        return reader_.CannotEnforce(
            "`oneOf` can be enforced only if its branches differ in type, in constants or in "
            "required properties; use `anyOf`");
      }
    }
  }

  TermId Enumeration(const Description& description, const SchemaNodes& values) {
    Types checked = 0;
    for (const SchemaJson* value : values) checked |= TypeOf(*value) & description.mentioned;
    const TermId rules = Typed(description, checked);
    std::vector<TermId> choices;
    for (const SchemaJson* value : values) {
      if ((TypeOf(*value) & checked) == 0 || Matches(rules, *value)) {
        choices.push_back(Literal(*value));
      }
    }
    return terms_.AnyOf(choices);
  }

  bool Matches(TermId term, const SchemaJson& value) {
    const TermId rest = terms_.DeriveText(term, value.dump());
    return terms_[rest].nullable;
  }

  TermId Literal(const SchemaJson& value) {
    if (value.is_primitive()) return terms_.Text(value.dump());
    if (value.is_array()) {
      std::vector<TermId> items;
      for (const SchemaJson& item : value) items.push_back(Literal(item));
      const int size = static_cast<int>(items.size());
      return syntax_.Array(items, kNothing, {size, size});
    }
    std::vector<Member> members;
    for (const auto& [name, member] : value.get_ref<const SchemaJson::object_t&>()) {
      members.push_back({Literal(name), Literal(member), /*required=*/true});
    }
    return syntax_.Object(members);
  }

  TermId Typed(const Description& value, Types types) {
    if (types == kAllTypes && value.parts.empty()) return syntax_.AnyValue();
    std::vector<TermId> choices;
    if ((types & kNullType) != 0) choices.push_back(terms_.Text("null"));
    if ((types & kBooleanType) != 0) {
      choices.insert(choices.end(), {terms_.Text("true"), terms_.Text("false")});
    }
    if ((types & kNumberTypes) != 0) choices.push_back(Number(value, (types & kFractionType) == 0));
    if ((types & kStringType) != 0) choices.push_back(String(value));
    if ((types & kArrayType) != 0) choices.push_back(Array(value));
    if ((types & kObjectType) != 0) choices.push_back(Object(value));
    return terms_.AnyOf(choices);
  }

  TermId Number(const Description& value, bool whole) {
    std::vector<NumberRule> rules;
    for (const SchemaJson* part : value.parts) {
      AddBounds(*part, /*lower=*/true, whole, rules);
      AddBounds(*part, /*lower=*/false, whole, rules);
    }
    for (const SchemaJson* step : reader_.All(value, "multipleOf")) {
      rules.push_back({NumberRule::Kind::kMultipleOf, DecimalText(step->get<double>())});
    }
    try {
      return syntax_.Number(whole, rules);
    } catch (const Error& error) {
      reader_.CannotEnforce(error.what());
      return syntax_.Number(whole);
    }
  }

  void AddBounds(const SchemaJson& schema, bool lower, bool whole, std::vector<NumberRule>& rules) {
    using Kind = NumberRule::Kind;
    const auto text = [](const SchemaJson& number) {
      return number.is_number_float() ? DecimalText(number.get<double>()) : number.dump();
    };
    const SchemaJson* closed = reader_.Find(schema, lower ? "minimum" : "maximum");
    const SchemaJson* open = reader_.Find(schema, lower ? "exclusiveMinimum" : "exclusiveMaximum");
    // In draft 4 it is a flag on the other.
    if (open != nullptr && open->is_boolean()) open = open->get<bool>() ? closed : nullptr;
    if (closed != nullptr) rules.push_back({lower ? Kind::kAtLeast : Kind::kAtMost, text(*closed)});
    if (open == nullptr) return;
    rules.push_back({lower ? Kind::kAbove : Kind::kBelow, text(*open)});
    // A fraction that is too near would be read as the bound itself. Near zero none can be written.
    const double next = std::nextafter(open->get<double>(), lower ? INFINITY : -INFINITY);
    if (!whole && std::isnormal(next)) {
      rules.push_back({lower ? Kind::kAtLeast : Kind::kAtMost, DecimalText(next)});
    }
  }

  TermId String(const Description& value) {
    const Counts length = reader_.CountsOf(value, "minLength", "maxLength");
    try {
      return PatternedString(value, length);
    } catch (const Error& error) {
      reader_.CannotEnforce(error.what());
      return syntax_.String({}, length);
    }
  }

  TermId PatternedString(const Description& value, Counts length) {
    std::vector<std::string> patterns;
    for (const SchemaJson* pattern : reader_.All(value, "pattern")) {
      patterns.push_back(pattern->get<std::string>());
    }
    std::vector<std::string> with_formats = patterns;
    for (const SchemaJson* format : reader_.All(value, "format")) {
      if (auto pattern = PatternOfFormat(format->get_ref<const std::string&>())) {
        with_formats.push_back(*pattern);
      }
    }
    const TermId string = syntax_.String(with_formats, length);
    // Zod's patterns say what it means by a format, such as a time without a zone.
    return string == kNothing && !patterns.empty() ? syntax_.String(patterns, length) : string;
  }

  TermId Array(const Description& value) {
    const Counts size = reader_.CountsOf(value, "minItems", "maxItems");
    for (const SchemaJson* unique : reader_.All(value, "uniqueItems")) {
      if (!unique->get<bool>() || size.max <= 1) continue;
      reader_.CannotEnforce("the keyword `uniqueItems` cannot be enforced");
    }
    const int count = reader_.NumFirstItems(value);
    std::vector<TermId> first(count);
    for (int i = 0; i < count; ++i) first[i] = Value(reader_.Item(value, i));
    return syntax_.Array(first, size.max > count ? Value(reader_.Item(value, count)) : kNothing,
                         size);
  }

  TermId Object(const Description& value) {
    const std::vector<std::string> names = reader_.Names(value);
    const std::optional<TermId> keys = Keys(value);
    const std::vector<Member> members = ListedMembers(value, names, keys);
    const Member other = OtherMember(value, names, keys);
    const Counts size = reader_.CountsOf(value, "minProperties", "maxProperties");
    const auto num_required = std::count_if(members.begin(), members.end(),
                                            [](const auto& member) { return member.required; });
    // The same name could be written twice, and which optional ones were is not counted.
    if (size.min > std::max<int64_t>(num_required, 1)) {
      reader_.CannotEnforce(
          "`minProperties` can be enforced only up to 1, or the number that are required");
    }
    if (size.max < std::ssize(names)) {
      reader_.CannotEnforce(
          "`maxProperties` can be enforced only if all the listed properties fit");
    }
    return syntax_.Object(members, other, size.After(static_cast<int>(names.size())).max,
                          size.min == 0);
  }

  // What `propertyNames` allows, if it is there.
  std::optional<TermId> Keys(const Description& object) {
    Description key{.types = kStringType};
    for (const SchemaJson* schema : reader_.All(object, "propertyNames")) reader_.Add(*schema, key);
    if (key.types == kStringType && key.parts.empty() && key.unions.empty()) return std::nullopt;
    return Value(key);
  }

  std::vector<Member> ListedMembers(const Description& object,
                                    const std::vector<std::string>& names,
                                    std::optional<TermId> keys) {
    const std::vector<std::string> list = reader_.Required(object);
    const std::set<std::string> required(list.begin(), list.end());
    std::vector<Member> members;
    const size_t path_size = path_.size();
    for (const std::string& name : names) {
      path_.append(".").append(name);
      const TermId key = !keys || Matches(*keys, name) ? Literal(name) : kNothing;
      members.push_back({key, Value(reader_.Property(object, name)), required.contains(name)});
      path_.resize(path_size);
    }
    return members;
  }

  Member OtherMember(const Description& object, const std::vector<std::string>& names,
                     std::optional<TermId> keys) {
    if (!reader_.WritesOtherNames(object)) return {};
    Description value;
    for (const SchemaJson* part : object.parts) {
      const SchemaJson* schema = reader_.Find(*part, "additionalProperties");
      if (const SchemaJson* patterns = reader_.Find(*part, "patternProperties")) {
        if (keys || !names.empty() || patterns->size() != 1) {
          reader_.CannotEnforce(
              "`patternProperties` can be enforced only with one pattern and no other names");
          continue;
        }
        keys = syntax_.String({patterns->begin().key()});
        schema = &patterns->front();
      }
      if (schema != nullptr) reader_.Add(*schema, value);
    }
    if (names.empty()) return {keys ? *keys : syntax_.String(), Value(value)};
    if (keys) return {};
    std::string listed;
    for (const std::string& name : names) listed.append("|").append(EscapeRegex(name));
    return {syntax_.String({"^(?!(" + listed.substr(1) + ")$)"}), Value(value)};
  }

  Terms& terms_;
  JsonSyntax& syntax_;
  SchemaReader reader_;
  std::map<std::tuple<Types, SchemaNodes, SchemaNodes, SchemaNodes>, Lowered> lowered_;
  bool has_rules_ = false;
  int depth_ = 0;
  std::string path_;  // Of the property at hand, with a dot before each name.
};

}  // namespace

TermId LowerSchema(std::string_view text, bool lenient, Terms& terms, JsonSyntax& syntax) {
  return SchemaLowering(text, lenient, terms, syntax).Lower();
}

}  // namespace nibble::grammar
