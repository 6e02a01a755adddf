#include "engine/checkpoint/hub/hub.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <system_error>

#include "engine/base/error.h"
#include "engine/base/files.h"
#include "engine/base/gguf_names.h"
#include "engine/checkpoint/hub/blob_download.h"
#include "engine/checkpoint/hub/gguf_snapshot.h"
#include "engine/checkpoint/hub/hub_cache.h"
#include "engine/checkpoint/hub/hub_client.h"
#include "engine/checkpoint/hub/hub_names.h"

namespace nibble {
namespace {

constexpr const char* kHubConfig = "config.json";
constexpr const char* kHubGptqConfig = "quantize_config.json";
constexpr const char* kHubTokenizer = "tokenizer.json";
constexpr const char* kHubWeights = "model.safetensors";
constexpr const char* kHubShardIndex = "model.safetensors.index.json";
constexpr const char* kHubAdapterConfig = "adapter_config.json";
constexpr const char* kHubAdapterWeights = "adapter_model.safetensors";
constexpr std::array kHubOptionalFiles = {
    "generation_config.json",  kHubGptqConfig,        "tokenizer_config.json",
    "special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"};

enum class HubFiles { kAll, kConfig, kAdapter };

std::set<std::string> ReadShardNames(const std::filesystem::path& index_path) {
  const nlohmann::json index = ReadJsonFile(index_path);
  const auto shards = index.find("weight_map");
  if (shards == index.end() || !shards->is_object()) {
    throw Error(ErrorKind::kBadModel, index_path.string() + " has no weight_map");
  }
  std::set<std::string> names;
  for (const nlohmann::json& name : *shards) {
    if (!name.is_string()) {
      throw Error(ErrorKind::kBadModel, index_path.string() + " has a shard that is not a name");
    }
    if (!IsConfinedPath(name.get_ref<const std::string&>())) {
      throw Error(ErrorKind::kBadModel, index_path.string() + " names the shard " + name.dump() +
                                            ", which is not a file in the model's folder");
    }
    names.insert(name.get<std::string>());
  }
  return names;
}

// The snapshot of `revision`, if it has every file that a model cannot do without.
std::optional<std::filesystem::path> FindCachedModel(const HubCache& cache,
                                                     const std::string& revision, HubFiles files) {
  const std::optional<std::string> commit = cache.CommitOf(revision);
  const auto has = [&](const std::string& name) { return cache.Has(*commit, name); };
  if (files == HubFiles::kAdapter) {
    if (!commit || !has(kHubAdapterConfig) || !has(kHubAdapterWeights)) return std::nullopt;
    return cache.Snapshot(*commit);
  }
  if (!commit || !has(kHubConfig) || !has(kHubTokenizer)) return std::nullopt;
  if (!has(kHubWeights)) {
    if (!has(kHubShardIndex)) return std::nullopt;
    const std::set<std::string> shards = ReadShardNames(cache.Snapshot(*commit) / kHubShardIndex);
    if (!std::all_of(shards.begin(), shards.end(), has)) return std::nullopt;
  }
  return cache.Snapshot(*commit);
}

// Fills in one revision's snapshot. Every file is asked for at one commit, so a push in the middle
// cannot mix two versions.
class SnapshotFetcher {
 public:
  SnapshotFetcher(const std::string& repository, HubClient& client, const HubCache& cache,
                  const ProgressCallback& progress)
      : repository_(repository), client_(client), cache_(cache), progress_(progress) {}

  std::filesystem::path FetchRevision(const std::string& revision, HubFiles files) {
    revision_ = revision;
    const char* const config = files == HubFiles::kAdapter ? kHubAdapterConfig : kHubConfig;
    commit_ = IsCommitHash(revision) ? revision : FindCommit(revision, config);
    Require(config);
    if (files == HubFiles::kConfig) return FinishWithoutWeights();
    if (files == HubFiles::kAdapter) {
      Require(kHubAdapterWeights);
    } else {
      FetchTokenizerAndWeights();
    }
    // Last of all, so that the older snapshot stays in use until this one is whole.
    cache_.SetCommit(revision, commit_);
    return cache_.Snapshot(commit_);
  }

 private:
  void FetchTokenizerAndWeights() {
    Require(kHubTokenizer);
    for (const char* name : kHubOptionalFiles) Fetch(name);
    if (cache_.Has(commit_, kHubShardIndex) || !Fetch(kHubWeights)) {
      if (!Fetch(kHubShardIndex)) RefuseWithout("weights in safetensors files");
      for (const std::string& shard : ReadShardNames(cache_.Snapshot(commit_) / kHubShardIndex)) {
        Require(shard);
      }
    }
  }

  // The revision is left pointing where it did, since this snapshot may not be whole.
  std::filesystem::path FinishWithoutWeights() {
    const auto exists = [&](const char* name) { return client_.Describe(commit_, name).exists; };
    if (!exists(kHubTokenizer)) RefuseWithout(kHubTokenizer);
    if (!exists(kHubWeights) && !exists(kHubShardIndex)) {
      RefuseWithout("weights in safetensors files");
    }
    Fetch(kHubGptqConfig);
    return cache_.Snapshot(commit_);
  }

  std::string FindCommit(const std::string& revision, const char* config_name) {
    const RemoteFile config = client_.Describe(revision, config_name);
    if (config.exists) return config.commit;
    if (!config.commit.empty()) RefuseWithout(config_name);
    throw HubFault(ErrorKind::kNotFound,
                   repository_ + " is not a folder here, and the hub has no model of that name " +
                       "at revision " + revision + ": check the spelling");
  }

  // Whether the commit has such a file.
  bool Fetch(const std::string& name) {
    if (cache_.Has(commit_, name)) return true;
    if (cache_.IsKnownAbsent(commit_, name)) return false;
    const RemoteFile file = client_.Describe(commit_, name);
    if (file.exists) {
      DownloadBlob(client_, cache_, file, progress_);
      cache_.Link(commit_, name, file.etag);
    } else if (file.commit == commit_) {
      cache_.MarkAbsent(commit_, name);
    }
    return file.exists;
  }

  void Require(const std::string& name) {
    if (!Fetch(name)) RefuseWithout(name);
  }

  [[noreturn]] void RefuseWithout(const std::string& what) const {
    throw HubFault(ErrorKind::kBadModel, repository_ + " cannot be served: it has no " + what +
                                             SuggestGgufTags({repository_, revision_}, client_));
  }

  const std::string& repository_;
  HubClient& client_;
  const HubCache& cache_;
  const ProgressCallback& progress_;
  std::string revision_;
  std::string commit_;
};

// `tag` is empty unless a GGUF file is wanted.
std::filesystem::path ResolveHubModel(const std::string& repository, const std::string& tag,
                                      const std::string& revision, const HubOptions& options,
                                      const ProgressCallback& progress, HubFiles files) {
  const HubCache cache(options.cache, repository);
  const GgufChoice gguf{repository, revision, tag};
  const std::optional<std::filesystem::path> cached =
      tag.empty() ? FindCachedModel(cache, revision, files) : FindCachedGguf(gguf, cache);
  if (cached && (options.offline || !cache.IsWritable())) return *cached;
  if (options.offline) {
    throw Error(ErrorKind::kNotFound,
                repository + (tag.empty() ? "" : ":" + tag) + " at revision " + revision +
                    " is not a folder, nor whole in the cache " + options.cache.string() +
                    ", and HF_HUB_OFFLINE forbids downloading it");
  }
  const auto fall_back = [&](const Error& error) {
    if (!cached) throw error;
    spdlog::warn("using the cached copy of {}: {}", repository, error.what());
    return *cached;
  };
  try {
    HubClient client(options, repository, /*impatient=*/cached.has_value());
    if (tag.empty()) {
      return SnapshotFetcher(repository, client, cache, progress).FetchRevision(revision, files);
    }
    return files == HubFiles::kAll ? FetchGguf(gguf, client, cache, progress)
                                   : FetchGgufHeaders(gguf, client, cache);
  } catch (const HubFault& fault) {
    return fall_back(fault);
  } catch (const std::system_error& error) {
    return fall_back(Error(ErrorKind::kUnavailable, "cannot write to the cache " +
                                                        options.cache.string() + " (" +
                                                        error.what() + "); HF_HUB_CACHE moves it"));
  }
}

std::filesystem::path ResolveFiles(const std::string& model, const std::string& revision,
                                   const HubOptions& options, const ProgressCallback& progress,
                                   HubFiles files) {
  std::error_code ignored;
  const std::filesystem::file_status status = std::filesystem::status(model, ignored);
  if (std::filesystem::is_directory(status) || IsGgufFile(model)) return model;
  if (std::filesystem::exists(status)) {
    throw Error(ErrorKind::kInvalidArgument,
                model + " is a file, but not GGUF; name the model's folder");
  }
  const size_t colon = model.find(':');
  const std::string repository = model.substr(0, colon);
  const std::string tag = colon == std::string::npos ? "" : model.substr(colon + 1);
  if (tag.empty() && model.ends_with(".gguf") && model.find('/') == std::string::npos) {
    throw Error(ErrorKind::kNotFound, "there is no file " + model);
  }
  if (!IsRepositoryName(repository) || model.ends_with(':')) {
    throw Error(
        ErrorKind::kNotFound,
        "'" + model +
            "' is neither a folder nor a GGUF file nor a Hugging Face name such as owner/model");
  }
  if (!revision.empty() && !IsConfinedPath(revision)) {
    throw Error(ErrorKind::kInvalidArgument, "'" + revision + "' is not a branch, tag or commit");
  }
  return ResolveHubModel(repository, tag, revision.empty() ? "main" : revision, options, progress,
                         files);
}

}  // namespace

std::filesystem::path ResolveModel(const std::string& model, const std::string& revision,
                                   const HubOptions& options, const ProgressCallback& progress) {
  return ResolveFiles(model, revision, options, progress, HubFiles::kAll);
}

std::filesystem::path ResolveModelConfig(const std::string& model, const std::string& revision,
                                         const HubOptions& options) {
  return ResolveFiles(model, revision, options, {}, HubFiles::kConfig);
}

std::filesystem::path ResolveAdapter(const std::string& adapter, const HubOptions& options,
                                     const ProgressCallback& progress) {
  std::error_code ignored;
  if (std::filesystem::exists(adapter, ignored)) return adapter;
  if (!IsRepositoryName(adapter)) {
    throw Error(ErrorKind::kNotFound,
                "the adapter '" + adapter + "' is neither a folder nor a Hugging Face name");
  }
  return ResolveHubModel(adapter, "", "main", options, progress, HubFiles::kAdapter);
}

}  // namespace nibble
