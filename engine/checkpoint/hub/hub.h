// Finds the files of a model, downloading it from the Hugging Face hub if need be. The cache is
// laid out as huggingface_hub's, so each uses what the other has fetched.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

namespace nibble {

struct HubOptions {
  // Reads the variables that huggingface_hub reads: HF_ENDPOINT, HF_HUB_CACHE, HF_HOME, HF_TOKEN
  // (or the token file), HF_HUB_OFFLINE, its two timeouts and the certificate variables. libcurl
  // reads the proxy variables itself.
  static HubOptions FromEnvironment();

  std::string endpoint;
  std::filesystem::path cache;
  std::string token;      // Empty for none. Sent to the endpoint's origin alone.
  std::string ca_bundle;  // These two are empty for the system's certificates.
  std::string ca_folder;
  bool offline = false;
  std::chrono::seconds metadata_timeout{10};
  std::chrono::seconds stall_timeout{30};  // For a download that receives nothing.
};

struct DownloadProgress {
  std::string_view file;
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
};

// Called on the caller's thread as a file's bytes arrive, at most about ten times a second, and
// once with done_bytes == total_bytes when it is whole. Throwing from it abandons the download,
// which a later call resumes.
using ProgressCallback = std::function<void(const DownloadProgress&)>;

// `model` is a folder or a GGUF file, which is returned as it is; a hub name such as "owner/name",
// which gives a folder; or "owner/name:Q4_K_M", which gives the GGUF file of that type. `revision`
// is a branch, tag or commit ("main" if empty). Only the files that serving needs are fetched. If
// the model is in the cache, the hub gets two seconds to report a newer commit, and no fault of the
// hub's keeps the cached copy from being returned.
//
// Throws Error: kNotFound, kUnauthenticated (gated), kUnavailable (no answer from the
// hub, or a cache that cannot be written), kInvalidArgument or kBadModel.
std::filesystem::path ResolveModel(const std::string& model, const std::string& revision,
                                   const HubOptions& options,
                                   const ProgressCallback& progress = {});

// Like ResolveModel, but of a hub model it fetches only the configuration, and makes sure that the
// hub has the tokenizer and the weights. Of a GGUF model it fetches the headers.
std::filesystem::path ResolveModelConfig(const std::string& model, const std::string& revision,
                                         const HubOptions& options);

// Like ResolveModel, for a PEFT adapter: a folder, or a hub name at its main branch.
std::filesystem::path ResolveAdapter(const std::string& adapter, const HubOptions& options,
                                     const ProgressCallback& progress = {});

}  // namespace nibble
