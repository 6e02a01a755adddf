#include "server/bench/event_stream.h"

#include <algorithm>
#include <utility>

#include "engine/base/error.h"

namespace nibble::bench {

std::vector<std::string> EventStream::Feed(std::string_view bytes) {
  std::vector<std::string> events;
  while (!bytes.empty()) {
    if (std::exchange(after_return_, false) && bytes.front() == '\n') bytes.remove_prefix(1);
    const auto end =
        std::find_if(bytes.begin(), bytes.end(), [](char c) { return c == '\n' || c == '\r'; });
    line_.append(bytes.begin(), end);
    if (line_.size() + data_.size() > kMaxEventBytes) {
      throw Error(ErrorKind::kUnavailable, "an event of the stream is longer than 16 MiB");
    }
    if (end == bytes.end()) break;
    after_return_ = *end == '\r';
    bytes.remove_prefix(end - bytes.begin() + 1);
    EndLine(events);
  }
  return events;
}

void EventStream::EndLine(std::vector<std::string>& events) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  constexpr std::string_view kField = "data:";
  std::string_view line = line_;
  if (std::exchange(first_line_, false) && line.starts_with(kByteOrderMark)) {
    line.remove_prefix(kByteOrderMark.size());
  }
  if (line.starts_with(kField)) {
    line.remove_prefix(kField.size());
    if (line.starts_with(' ')) line.remove_prefix(1);
    data_.append(line).push_back('\n');
  } else if (line.empty() && !data_.empty()) {
    data_.pop_back();
    if (!data_.empty()) events.push_back(std::exchange(data_, {}));
  }
  line_.clear();
}

}  // namespace nibble::bench
