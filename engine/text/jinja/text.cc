#include "engine/text/jinja/text.h"

#include <algorithm>
#include <utility>

#include "engine/text/jinja/limits.h"

namespace nibble::jinja {
namespace {

[[noreturn]] void FailTextTooLong() {
  Fail("a string or the output is longer than ", std::to_string(kMaxTextBytes >> 20), " MiB");
}

}  // namespace

void Text::Buffer::Mark(size_t size, Origin origin) {
  if (size == 0) return;
  const size_t begin = runs.empty() ? 0 : runs.back().end;
  if (begin + size > kMaxTextBytes) FailTextTooLong();
  if (runs.empty() || runs.back().origin != origin) runs.push_back({begin, begin, origin});
  runs.back().end += size;
}

void Text::Buffer::Append(std::string_view more, Origin origin) {
  Mark(more.size(), origin);
  bytes.append(more);
}

void Text::Buffer::Append(const Text& more) {
  for (const Run& run : more.Runs()) Mark(run.end - run.begin, run.origin);
  bytes.append(more.view());
}

Text::Text(std::string_view bytes, Origin origin)
    : buffer_(std::make_shared<Buffer>()), end_(bytes.size()) {
  buffer_->Append(bytes, origin);
}

Text::Text(Buffer buffer)
    : buffer_(std::make_shared<Buffer>(std::move(buffer))), end_(buffer_->bytes.size()) {}

std::string_view Text::view() const {
  return buffer_ ? std::string_view(buffer_->bytes.data() + begin_, size()) : "";
}

std::vector<Run> Text::Runs() const {
  std::vector<Run> runs;
  if (empty()) return runs;
  const std::vector<Run>& all = buffer_->runs;
  auto run = std::partition_point(all.begin(), all.end(),
                                  [this](const Run& other) { return other.end <= begin_; });
  for (; run != all.end() && run->begin < end_; ++run) {
    runs.push_back(
        {std::max(run->begin, begin_) - begin_, std::min(run->end, end_) - begin_, run->origin});
  }
  return runs;
}

Origin Text::OverallOrigin() const {
  const std::vector<Run> runs = Runs();
  if (runs.empty()) return Origin::kTemplate;
  return runs.size() == 1 ? runs[0].origin : Origin::kData;
}

Text Text::Slice(size_t begin, size_t end) const {
  Text slice = *this;
  slice.begin_ = begin_ + begin;
  slice.end_ = begin_ + end;
  return slice;
}

Text Text::WithMarkup(bool is_markup) const {
  Text text = *this;
  text.is_markup_ = is_markup;
  return text;
}

bool Text::ExtendsInPlace() const {
  return buffer_ && buffer_->extensible && end_ == buffer_->bytes.size();
}

Text Text::Concatenate(const Text& left, const Text& right) {
  Text result = left.WithMarkup(false);
  if (!left.ExtendsInPlace()) {
    result = Text(Buffer{.extensible = true});
    result.buffer_->Append(left);
  }
  result.buffer_->Append(right);
  result.end_ = result.buffer_->bytes.size();
  return result;
}

void TextBuilder::Repeat(const Text& text, size_t count) {
  if (text.empty()) return;
  if (count > kMaxTextBytes / text.size()) FailTextTooLong();
  const std::vector<Run> runs = text.Runs();
  for (size_t i = 0; i < count; ++i) {
    for (const Run& run : runs) buffer_.Mark(run.end - run.begin, run.origin);
    buffer_.bytes.append(text.view());
  }
}

Text TextBuilder::Build() { return Text(std::exchange(buffer_, {})); }

}  // namespace nibble::jinja
