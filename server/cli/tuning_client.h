// The client's side of the files and fine-tuning API.
#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>

namespace nibble {

struct TuningServer {
  std::string url = "http://127.0.0.1:8000";
  std::string api_key;
  std::string ca_file;  // Empty trusts the system's authorities.
};

// Paths follow "/v1". A failure throws Error with the server's message: kUnavailable if it may
// pass, as when the server restarts, and otherwise kInvalidArgument.
class TuningClient {
 public:
  explicit TuningClient(TuningServer server);

  const std::string& root() const { return root_; }

  nlohmann::json Get(const std::string& path) const;
  nlohmann::json Post(const std::string& path, const nlohmann::json& body) const;
  void Delete(const std::string& path) const;
  std::string Upload(const std::filesystem::path& file) const;  // Returns its id.

 private:
  // `prepare` is given libcurl's handle.
  nlohmann::json Call(const std::string& path, bool sends_json,
                      const std::function<void(void*)>& prepare) const;

  TuningServer server_;
  std::string root_;
};

// The path of a job, whose id may be any text.
std::string TuningJobPath(const std::string& id);

}  // namespace nibble
