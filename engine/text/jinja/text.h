// Strings that remember which of their bytes came from the caller's data and which from the
// template.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace nibble::jinja {

enum class Origin { kTemplate, kData };

// A stretch of bytes of one origin.
struct Run {
  size_t begin = 0;
  size_t end = 0;
  Origin origin = Origin::kTemplate;
};

// An immutable window on a shared buffer, so copies and slices take constant time.
class Text {
 public:
  Text() = default;
  explicit Text(std::string_view bytes, Origin origin = Origin::kTemplate);

  // Valid until the next `Concatenate`.
  std::string_view view() const;
  size_t size() const { return end_ - begin_; }
  bool empty() const { return begin_ == end_; }

  // Covers the text in order; neighbours differ in origin.
  std::vector<Run> Runs() const;
  // kData if any byte is.
  Origin OverallOrigin() const;

  Text Slice(size_t begin, size_t end) const;

  // Jinja's "safe" strings, which HTML-escape whatever is added to them.
  bool is_markup() const { return is_markup_; }
  Text WithMarkup(bool is_markup) const;

  // The result of a concatenation is extended in place by the next one, so that a template which
  // gathers its output with `ns.out = ns.out + piece` takes linear time. Other buffers, such as a
  // template's literals that threads share, are never written.
  static Text Concatenate(const Text& left, const Text& right);
  bool ExtendsInPlace() const;

 private:
  friend class TextBuilder;

  struct Buffer {
    void Append(std::string_view more, Origin origin);
    void Append(const Text& more);
    void Mark(size_t size, Origin origin);

    std::string bytes;
    std::vector<Run> runs;
    bool extensible = false;
  };

  explicit Text(Buffer buffer);

  std::shared_ptr<Buffer> buffer_;
  size_t begin_ = 0;
  size_t end_ = 0;
  bool is_markup_ = false;
};

// Gathers pieces into a Text; throws rather than grow past kMaxTextBytes.
class TextBuilder {
 public:
  void Append(std::string_view bytes, Origin origin = Origin::kTemplate) {
    buffer_.Append(bytes, origin);
  }
  void Append(const Text& text) { buffer_.Append(text); }
  void Repeat(const Text& text, size_t count);

  // Leaves the builder empty.
  Text Build();

 private:
  Text::Buffer buffer_;
};

}  // namespace nibble::jinja
