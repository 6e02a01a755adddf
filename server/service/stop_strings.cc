#include "server/service/stop_strings.h"

#include <algorithm>
#include <utility>

namespace nibble {

StopString::StopString(std::string text) : text_(std::move(text)), borders_(text_.size() + 1) {
  for (size_t length = 2; length <= text_.size(); ++length) {
    borders_[length] = Advance(borders_[length - 1], text_[length - 1]);
  }
}

size_t StopString::Advance(size_t matched, char byte) const {
  while (matched == text_.size() || (matched > 0 && text_[matched] != byte)) {
    matched = borders_[matched];
  }
  return text_[matched] == byte ? matched + 1 : 0;
}

StopFilter::StopFilter(const std::vector<StopString>& stops, bool keep_match)
    : stops_(&stops), keep_match_(keep_match), matched_(stops.size()) {}

std::string StopFilter::Push(std::string_view piece, bool armed) {
  if (matched_.empty()) return std::string(piece);
  for (const char byte : piece) {
    held_.push_back(byte);
    const StopString* longest = nullptr;
    for (size_t i = 0; i < matched_.size(); ++i) {
      const StopString& stop = (*stops_)[i];
      matched_[i] = stop.Advance(matched_[i], byte);
      if (matched_[i] < stop.size()) continue;
      if (longest == nullptr || stop.size() > longest->size()) longest = &stop;
    }
    if (armed && longest != nullptr) {
      match_ = longest;
      if (!keep_match_) held_.resize(held_.size() - longest->size());
      return Flush();
    }
  }
  // A partial match starts where a character does, so this cut never splits one.
  const size_t num_free = held_.size() - *std::max_element(matched_.begin(), matched_.end());
  std::string text = held_.substr(0, num_free);
  held_.erase(0, num_free);
  return text;
}

std::string StopFilter::Flush() {
  std::fill(matched_.begin(), matched_.end(), 0);
  return std::exchange(held_, {});
}

}  // namespace nibble
