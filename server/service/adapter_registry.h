// The adapters that requests may ask for by name.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/model/adapter.h"

namespace nibble {

struct ServedAdapter;

// A name that requests may give as `model`.
struct ListedModel {
  std::string name;
  int64_t created = 0;  // Unix time.
  std::string parent;   // For an adapter, the base model's first name.
};

struct AdapterRules {
  std::vector<LoraSite> sites;
  std::vector<std::string> base_names;  // At least one. No adapter may have any of them.
  int max_rank = 0;                     // 0 refuses every adapter.
  int max_resident = 0;                 // Stored adapters that stay in memory when not in use.
};

// There are two kinds of adapter, and the methods for one never touch the other. A loaded one is
// read at once and stays in memory, since its folder is somebody else's. A stored one lies in a
// folder that the server keeps, and is read when it is asked for.
//
// A request holds the weights that it started with, whatever happens to their name. All methods may
// be called from any thread, and none waits while another adapter is read.
class AdapterRegistry {
 public:
  explicit AdapterRegistry(AdapterRules rules);
  ~AdapterRegistry();

  const std::vector<LoraSite>& sites() const { return rules_.sites; }
  int max_rank() const { return rules_.max_rank; }

  // Reads a PEFT folder. Throws Error(kInvalidArgument), and then nothing has changed. A name that
  // is taken is refused unless `replace`.
  void Load(const std::string& name, const std::filesystem::path& folder, bool replace);
  // Throws kNotFound, or kInvalidArgument for a stored adapter.
  void Unload(const std::string& name);

  // Reads nothing yet. It takes the name from any adapter that has it; it throws kInvalidArgument
  // for the base model's name, or one with a comma, a control character or over 256 bytes.
  void AddStored(const std::string& name, const std::filesystem::path& folder, int64_t created);
  // Returns whether there was one. Its folder may then be deleted.
  bool RemoveStored(const std::string& name);

  // Null if there is none. Takes as long as reading it, and throws kBadModel if that fails.
  std::shared_ptr<const ServedAdapter> Acquire(std::string_view name);
  // Whether Acquire, if it were called now, would wait for the disk.
  bool MustRead(std::string_view name) const;

  std::optional<ListedModel> Describe(std::string_view name) const;
  std::vector<ListedModel> List() const;  // By name.

 private:
  struct Entry;

  void CheckName(const std::string& name) const;
  void CheckLoadable(const std::string& name, bool replace) const;
  std::shared_ptr<const ServedAdapter> ReadStored(const std::string& name, Entry& entry);
  void KeepResident(const std::shared_ptr<const ServedAdapter>& adapter);

  const AdapterRules rules_;
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Entry>, std::less<>> entries_;
  std::vector<std::shared_ptr<const ServedAdapter>> resident_;  // The last used is last.
};

}  // namespace nibble
