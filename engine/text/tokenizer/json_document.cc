#include "engine/text/tokenizer/json_document.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "engine/base/error.h"

namespace nibble {
namespace {

// Receives the parser's events, and builds a tree of all but the two big tables.
class TokenizerDocumentBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  using Json = nlohmann::json;

  TokenizerDocumentBuilder(Json& root, BpeSpec& bpe) : root_(root), bpe_(bpe) {}

  bool null() override { return AddScalar(nullptr); }
  bool boolean(bool value) override { return AddScalar(value); }
  bool number_integer(int64_t value) override { return AddScalar(value); }
  bool number_float(double value, const std::string&) override { return AddScalar(value); }
  bool binary(Json::binary_t&) override { return false; }

  bool number_unsigned(uint64_t value) override {
    if (place_ != Place::kVocabulary) return AddScalar(value);
    const size_t id = CheckedTokenId(static_cast<int64_t>(value));
    if (id >= bpe_.tokens.size()) bpe_.tokens.resize(id + 1);
    bpe_.tokens[id] = key_;
    return true;
  }

  bool string(std::string& value) override {
    if (place_ == Place::kMerges) {
      const size_t space = value.find(' ');
      if (space == std::string::npos) RefuseEntry();
      bpe_.merges.push_back({value.erase(space, 1), space});
    } else if (place_ == Place::kMergePair) {
      BpeSpec::Merge& merge = bpe_.merges.back();
      merge.left_size = merge.joined.size();
      merge.joined += value;
      ++pair_size_;
    } else {
      AddScalar(value);
    }
    return true;
  }

  bool key(std::string& name) override {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(size_t) override {
    if (!AtModelField("vocab")) return Open(Json::object());
    place_ = Place::kVocabulary;
    return true;
  }

  bool start_array(size_t) override {
    if (place_ == Place::kMerges) {
      place_ = Place::kMergePair;
      bpe_.merges.emplace_back();
      pair_size_ = 0;
    } else if (AtModelField("merges")) {
      place_ = Place::kMerges;
    } else {
      Open(Json::array());
    }
    return true;
  }

  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool parse_error(size_t, const std::string&, const Json::exception& error) override {
    throw Error(ErrorKind::kBadModel, std::string("it is not valid JSON: ") + error.what());
  }

 private:
  enum class Place { kTree, kVocabulary, kMerges, kMergePair };

  // Real files nest six deep. The limit also bounds the recursion of whoever reads the tree.
  static constexpr size_t kMaxDepth = 64;

  [[noreturn]] void RefuseEntry() const {
    throw Error(ErrorKind::kBadModel, place_ == Place::kVocabulary
                                          ? "the id of '" + key_ + "' is not a whole number"
                                          : "a merge is not a pair of tokens");
  }

  bool AtModelField(std::string_view name) const {
    return place_ == Place::kTree && in_model_ && open_.size() == 2 && key_ == name;
  }

  Json& Add(Json value) {
    if (place_ != Place::kTree) RefuseEntry();
    if (open_.empty()) return root_ = std::move(value);
    Json& parent = *open_.back();
    if (parent.is_object()) return parent[key_] = std::move(value);
    parent.push_back(std::move(value));
    return parent.back();
  }

  bool AddScalar(Json value) {
    Add(std::move(value));
    return true;
  }

  bool Open(Json container) {
    if (open_.size() == kMaxDepth) throw Error(ErrorKind::kBadModel, "it is nested too deeply");
    open_.push_back(&Add(std::move(container)));
    return true;
  }

  bool Close() {
    if (place_ == Place::kTree) open_.pop_back();
    if (place_ == Place::kMergePair && pair_size_ != 2) RefuseEntry();
    place_ = place_ == Place::kMergePair ? Place::kMerges : Place::kTree;
    return true;
  }

  Json& root_;
  BpeSpec& bpe_;
  std::vector<Json*> open_;
  std::string key_;
  Place place_ = Place::kTree;
  bool in_model_ = false;
  int pair_size_ = 0;
};

}  // namespace

nlohmann::json ParseTokenizerDocument(std::string_view text, BpeSpec& bpe) {
  nlohmann::json root;
  TokenizerDocumentBuilder builder(root, bpe);
  nlohmann::json::sax_parse(text, &builder);
  return root;
}

int32_t CheckedTokenId(int64_t id) {
  constexpr int64_t kMaxVocabulary = 1 << 22;  // Sixteen times Gemma's.
  if (id < 0 || id >= kMaxVocabulary) {
    throw Error(ErrorKind::kBadModel, "the token id " + std::to_string(id) + " is out of range");
  }
  return static_cast<int32_t>(id);
}

}  // namespace nibble
