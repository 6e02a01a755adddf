#include "engine/text/grammar/schema_reader.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <utility>

namespace nibble::grammar {
namespace {

constexpr Types kSchemaTypes = kObjectType | kBooleanType;

struct Keyword {
  std::string_view name;
  Types takes;      // What its value may be; none if it cannot be enforced.
  Types about = 0;  // The types that it restricts.
};

// The standard has validators pass over any other.
constexpr Keyword kKeywords[] = {
    {"type", kStringType | kArrayType},
    {"enum", kArrayType},
    {"$ref", kStringType},
    {"allOf", kArrayType},
    {"anyOf", kArrayType},
    {"oneOf", kArrayType},
    {"not", kSchemaTypes},
    {"minimum", kNumberTypes, kNumberTypes},
    {"maximum", kNumberTypes, kNumberTypes},
    {"exclusiveMinimum", kNumberTypes | kBooleanType, kNumberTypes},
    {"exclusiveMaximum", kNumberTypes | kBooleanType, kNumberTypes},
    {"multipleOf", kNumberTypes, kNumberTypes},
    {"minLength", kIntegerType, kStringType},
    {"maxLength", kIntegerType, kStringType},
    {"pattern", kStringType, kStringType},
    {"format", kStringType, kStringType},
    {"items", kSchemaTypes | kArrayType, kArrayType},
    {"prefixItems", kArrayType, kArrayType},
    {"additionalItems", kSchemaTypes, kArrayType},
    {"minItems", kIntegerType, kArrayType},
    {"maxItems", kIntegerType, kArrayType},
    {"uniqueItems", kBooleanType, kArrayType},
    {"properties", kObjectType, kObjectType},
    {"required", kArrayType, kObjectType},
    {"additionalProperties", kSchemaTypes, kObjectType},
    {"patternProperties", kObjectType, kObjectType},
    {"propertyNames", kSchemaTypes, kObjectType},
    {"minProperties", kIntegerType, kObjectType},
    {"maxProperties", kIntegerType, kObjectType},
    {"if", 0},
    {"contains", 0},
    {"dependencies", 0},
    {"dependentRequired", 0},
    {"dependentSchemas", 0},
    {"unevaluatedItems", 0},
    {"unevaluatedProperties", 0},
    {"$dynamicRef", 0},
    {"$recursiveRef", 0},
};

Types TypesNamed(const SchemaJson& name) {
  constexpr std::pair<std::string_view, Types> kNames[] = {
      {"null", kNullType},      {"boolean", kBooleanType}, {"integer", kIntegerType},
      {"number", kNumberTypes}, {"string", kStringType},   {"array", kArrayType},
      {"object", kObjectType}};
  for (const auto& [known, types] : kNames) {
    if (name.is_string() && name.get_ref<const std::string&>() == known) return types;
  }
  Refuse("the `type` " + Quoted(name.dump()) + " is not one of JSON Schema's");
}

// Parsing keeps the order of keys, so it searches an object for each one, and copies it as it
// grows.
void ChargeForParsing(std::string_view text, Budget& budget) {
  std::vector<size_t> num_keys = {0};
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char byte = text[i];
    if (in_string && byte == '\\') ++i;
    if (byte == '"') in_string = !in_string;
    if (in_string) continue;
    if (byte == '{' || byte == '[') num_keys.push_back(0);
    if ((byte == '}' || byte == ']') && num_keys.size() > 1) num_keys.pop_back();
    if (byte == ':') budget.Spend(num_keys.back()++ / 8);
    if (byte == ':' || byte == ',') budget.Spend(2 * num_keys.size());
    if (num_keys.size() > kMaxNesting + 1) {
      Refuse("the schema nests more than " + std::to_string(kMaxNesting) + " levels");
    }
  }
}

// A step of a JSON pointer in a URI.
std::string DecodePointerStep(std::string_view step) {
  std::string key;
  for (size_t i = 0; i < step.size(); ++i) {
    uint8_t byte = step[i];
    const std::string_view digits = step.substr(i + 1, 2);
    if (byte == '%' && digits.size() == 2 &&
        std::from_chars(digits.begin(), digits.end(), byte, 16).ptr == digits.end()) {
      i += 2;
    } else if (step[i] == '~' && (digits.starts_with('0') || digits.starts_with('1'))) {
      byte = step[++i] == '0' ? '~' : '/';
    }
    key += static_cast<char>(byte);
  }
  return key;
}

SchemaNodes ElementsOf(const SchemaJson& list) {
  SchemaNodes elements;
  for (const SchemaJson& element : list) elements.push_back(&element);
  return elements;
}

}  // namespace

Types TypeOf(const SchemaJson& value) {
  if (value.is_number()) {
    const auto number = value.get<double>();
    return number == std::floor(number) ? kIntegerType : kFractionType;
  }
  if (value.is_boolean()) return kBooleanType;
  if (value.is_string()) return kStringType;
  if (value.is_array()) return kArrayType;
  return value.is_object() ? kObjectType : kNullType;
}

SchemaReader::SchemaReader(std::string_view text, bool lenient, Budget& budget)
    : lenient_(lenient), budget_(budget) {
  ChargeForParsing(text, budget_);
  root_ = SchemaJson::parse(text, nullptr, /*allow_exceptions=*/false);
  if (root_.is_discarded()) Refuse("the schema is not valid JSON");
}

void SchemaReader::CannotEnforce(const std::string& message) const {
  if (!lenient_) Refuse(message);
}

const SchemaJson* SchemaReader::Find(const SchemaJson& object, const std::string& key) {
  budget_.Spend(1 + object.size() / 8);
  const auto found = object.find(key);
  return found == object.end() ? nullptr : &*found;
}

// Returns whether the schema restricts some type.
bool SchemaReader::CheckKeywords(const SchemaJson& schema, Description& description) {
  budget_.Spend(4 * schema.size());
  Types about = 0;
  for (const auto& [name, value] : schema.get_ref<const SchemaJson::object_t&>()) {
    for (const Keyword& keyword : kKeywords) {
      if (keyword.name != name) continue;
      if (keyword.takes == 0) {
        CannotEnforce("the keyword " + Quoted(name) + " cannot be enforced");
      } else if ((keyword.takes & TypeOf(value)) == 0 ||
                 (keyword.takes == kIntegerType && value.get<double>() < 0)) {
        Refuse("the keyword " + Quoted(name) + " cannot have the value " + Quoted(value.dump()));
      }
      about |= keyword.about;
    }
  }
  description.mentioned |= about;
  return about != 0;
}

void SchemaReader::Add(const SchemaJson& schema, Description& description, int depth) {
  if (schema.is_boolean()) {
    if (!schema.get<bool>()) description.types = 0;
    return;
  }
  if (!schema.is_object()) Refuse(Quoted(schema.dump()) + " is not a schema");
  if (depth > kMaxReferenceDepth) Refuse("too many `$ref`s and `allOf`s lead to one another");
  SchemaNodes& visited = description.visited;
  budget_.Spend(8 + visited.size() / 16);
  if (std::count(visited.begin(), visited.end(), &schema) > 0) return;
  visited.push_back(&schema);

  const auto find = [&](const char* keyword) { return Find(schema, keyword); };
  if (CheckKeywords(schema, description) || find("enum") != nullptr || find("const") != nullptr) {
    description.parts.push_back(&schema);
  }
  if (const SchemaJson* type = find("type")) {
    budget_.Spend(type->size());
    Types types = 0;
    for (const SchemaJson& name : *type) types |= TypesNamed(name);  // A string is its own list.
    description.types &= types;
  }
  if (const SchemaJson* negated = find("not")) {
    const bool fits_all = negated->is_boolean() ? negated->get<bool>() : negated->empty();
    if (!fits_all && negated->is_object()) CannotEnforce("the keyword `not` cannot be enforced");
    if (fits_all) description.types = 0;
  }
  if (const SchemaJson* branches = find("anyOf")) description.unions.push_back(branches);
  if (const SchemaJson* branches = find("oneOf")) {
    description.unions.push_back(branches);
    description.exclusive_unions.push_back(branches);
  }
  if (const SchemaJson* discriminator = find("discriminator")) {
    const SchemaJson* name = Find(*discriminator, "propertyName");
    if (name != nullptr && name->is_string()) description.tags.push_back(name);
  }
  if (const SchemaJson* reference = find("$ref")) {
    Add(Resolve(reference->get_ref<const std::string&>()), description, depth + 1);
  }
  if (const SchemaJson* all = find("allOf")) {
    budget_.Spend(all->size());
    for (const SchemaJson& part : *all) Add(part, description, depth + 1);
  }
}

const SchemaJson& SchemaReader::Resolve(const std::string& reference) {
  budget_.Spend(reference.size());
  if (reference != "#" && !reference.starts_with("#/")) {
    Refuse("the `$ref` " + Quoted(reference) + " is not a pointer within the schema (`#/...`)");
  }
  const SchemaJson* target = &root_;
  for (size_t begin = 2; begin <= reference.size();) {
    const size_t end = std::min(reference.find('/', begin), reference.size());
    const std::string key =
        DecodePointerStep(std::string_view(reference).substr(begin, end - begin));
    size_t index = target->size();
    std::from_chars(key.data(), key.data() + key.size(), index);
    target = target->is_array() && index < target->size() ? &(*target)[index] : Find(*target, key);
    if (target == nullptr) Refuse("the `$ref` " + Quoted(reference) + " points to nothing");
    begin = end + 1;
  }
  return *target;
}

std::vector<Description> SchemaReader::Branches(const Description& description) {
  std::vector<Description> branches;
  for (const SchemaJson& schema : *description.unions.back()) {
    budget_.Spend(32 + description.visited.size());
    Description& branch = branches.emplace_back(description);
    branch.unions.pop_back();
    Add(schema, branch);
  }
  return branches;
}

SchemaNodes SchemaReader::All(const Description& description, const std::string& keyword) {
  SchemaNodes values;
  for (const SchemaJson* part : description.parts) {
    if (const SchemaJson* value = Find(*part, keyword)) values.push_back(value);
  }
  return values;
}

Counts SchemaReader::CountsOf(const Description& description, const std::string& min,
                              const std::string& max) {
  const auto count = [](const SchemaJson* value) {
    return static_cast<int>(std::min<double>(value->get<double>(), kNoLimit - 1));
  };
  Counts counts;
  for (const SchemaJson* value : All(description, min)) {
    counts.min = std::max(counts.min, count(value));
  }
  for (const SchemaJson* value : All(description, max)) {
    counts.max = std::min(counts.max, count(value));
  }
  return counts;
}

void SchemaReader::KeepAmong(const SchemaNodes& others, SchemaNodes& values) {
  const auto spelling = [&](const SchemaJson* value) {
    std::string text = value->dump();
    budget_.Spend(8 + text.size());
    if (value->is_number_float() && text.ends_with(".0")) text.resize(text.size() - 2);
    return text;
  };
  std::set<std::string> kept;
  for (const SchemaJson* other : others) kept.insert(spelling(other));
  std::erase_if(values, [&](const SchemaJson* value) { return !kept.contains(spelling(value)); });
}

std::optional<SchemaNodes> SchemaReader::Listed(const Description& description) {
  std::optional<SchemaNodes> values;
  const auto narrow = [&](const SchemaNodes& list) {
    budget_.Spend(list.size());
    if (values) return KeepAmong(list, *values);
    values = list;
  };
  for (const SchemaJson* value : All(description, "const")) narrow({value});
  for (const SchemaJson* list : All(description, "enum")) narrow(ElementsOf(*list));
  if (!values) return values;
  std::erase_if(*values,
                [&](const SchemaJson* value) { return (TypeOf(*value) & description.types) == 0; });
  return values;
}

std::vector<std::string> SchemaReader::Required(const Description& description) {
  std::vector<std::string> names;
  const auto add = [&](const SchemaJson& name) {
    if (!name.is_string()) Refuse("the keyword `required` must list names");
    budget_.Spend(4 + names.emplace_back(name.get_ref<const std::string&>()).size() / 16);
  };
  for (const SchemaJson* tag : description.tags) add(*tag);
  for (const SchemaJson* list : All(description, "required")) {
    for (const SchemaJson& name : *list) add(name);
  }
  return names;
}

std::vector<std::string> SchemaReader::Names(const Description& description) {
  std::vector<std::string> names;
  std::set<std::string> known;
  const auto add = [&](const std::string& name) {
    budget_.Spend(8 + name.size() / 16);
    if (known.insert(name).second) names.push_back(name);
  };
  for (const SchemaJson* properties : All(description, "properties")) {
    for (const auto& entry : properties->get_ref<const SchemaJson::object_t&>()) add(entry.first);
  }
  for (const std::string& name : Required(description)) add(name);
  return names;
}

// The standard allows them unless told otherwise, but who lists properties does not expect others.
bool SchemaReader::WritesOtherNames(const Description& description) {
  if (!All(description, "patternProperties").empty()) return true;
  const SchemaNodes others = All(description, "additionalProperties");
  if (others.empty()) return All(description, "properties").empty();
  return std::none_of(others.begin(), others.end(), [](const SchemaJson* schema) {
    return schema->is_boolean() && !schema->get<bool>();
  });
}

Description SchemaReader::Property(const Description& description, const std::string& name) {
  Description property;
  for (const SchemaJson* part : description.parts) {
    const SchemaJson* properties = Find(*part, "properties");
    const SchemaJson* schema = properties != nullptr ? Find(*properties, name) : nullptr;
    if (schema == nullptr && Find(*part, "patternProperties") == nullptr) {
      schema = Find(*part, "additionalProperties");
    }
    if (schema != nullptr) Add(*schema, property);
  }
  return property;
}

// Before the draft of 2020, a tuple was a list in `items`, and `additionalItems` followed it.
const SchemaJson* SchemaReader::FirstItems(const SchemaJson& schema) {
  const SchemaJson* items = Find(schema, "items");
  return items != nullptr && items->is_array() ? items : Find(schema, "prefixItems");
}

int SchemaReader::NumFirstItems(const Description& description) {
  size_t count = 0;
  for (const SchemaJson* part : description.parts) {
    if (const SchemaJson* first = FirstItems(*part)) count = std::max(count, first->size());
  }
  return static_cast<int>(count);
}

Description SchemaReader::Item(const Description& description, int index) {
  Description item;
  for (const SchemaJson* part : description.parts) {
    const SchemaJson* first = FirstItems(*part);
    const SchemaJson* schema = Find(*part, "items");
    if (schema != nullptr && schema->is_array()) schema = Find(*part, "additionalItems");
    if (first != nullptr && static_cast<size_t>(index) < first->size()) schema = &(*first)[index];
    if (schema != nullptr) Add(*schema, item);
  }
  return item;
}

}  // namespace nibble::grammar
