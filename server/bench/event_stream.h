// Splits a body of server-sent events into the events' data, however the network cut it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace nibble::bench {

class EventStream {
 public:
  static constexpr size_t kMaxEventBytes = size_t{16} << 20;

  // The data of the events that `bytes` complete. Throws Error past kMaxEventBytes.
  std::vector<std::string> Feed(std::string_view bytes);

 private:
  void EndLine(std::vector<std::string>& events);

  std::string line_;
  std::string data_;  // Each line of it with a line feed.
  bool first_line_ = true;
  bool after_return_ = false;
};

}  // namespace nibble::bench
