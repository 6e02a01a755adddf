#include "server/service/adapter_registry.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "engine/adapters/peft.h"
#include "engine/base/error.h"
#include "engine/served_adapter.h"
#include "server/service/validate.h"

namespace nibble {
namespace {

constexpr size_t kMaxAdapterNameBytes = 256;

[[noreturn]] void RefuseTunedName() {
  RefuseField("lora_name", "is a fine-tuned model, which only DELETE /v1/models/{model} removes");
}

}  // namespace

struct AdapterRegistry::Entry {
  int64_t created = 0;
  std::shared_ptr<const ServedAdapter> loaded;  // Null for a stored adapter, which has the rest.
  std::filesystem::path folder;
  std::mutex reading;  // So that a burst of requests reads the folder once.
  std::weak_ptr<const ServedAdapter> in_memory;  // Written under both that and the registry's lock.
};

AdapterRegistry::AdapterRegistry(AdapterRules rules) : rules_(std::move(rules)) {}
AdapterRegistry::~AdapterRegistry() = default;

// Names go into logs, and into a metric's label with commas between them.
void AdapterRegistry::CheckName(const std::string& name) const {
  const auto is_unfit = [](unsigned char c) { return c == ',' || c < ' ' || c == 0x7F; };
  if (name.empty() || name.size() > kMaxAdapterNameBytes ||
      std::any_of(name.begin(), name.end(), is_unfit)) {
    RefuseField("lora_name", "must have 1 to " + std::to_string(kMaxAdapterNameBytes) +
                                 " bytes, and no comma or control character");
  }
  if (std::count(rules_.base_names.begin(), rules_.base_names.end(), name) > 0) {
    RefuseField("lora_name", "is a name of the base model");
  }
}

// The caller holds the lock.
void AdapterRegistry::CheckLoadable(const std::string& name, bool replace) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) return;
  if (!found->second->loaded) RefuseTunedName();
  if (!replace) RefuseField("lora_name", "is already loaded; `load_inplace` replaces it");
}

void AdapterRegistry::Load(const std::string& name, const std::filesystem::path& folder,
                           bool replace) {
  CheckName(name);
  if (rules_.max_rank == 0) {
    throw Error(ErrorKind::kInvalidArgument, "adapters need a server started with --enable-lora");
  }
  std::unique_lock lock(mutex_);
  CheckLoadable(name, replace);
  lock.unlock();

  auto entry = std::make_shared<Entry>();
  entry->created = std::time(nullptr);
  try {
    entry->loaded =
        std::make_shared<ServedAdapter>(name, ReadPeftFolder(folder, sites(), max_rank()));
  } catch (const Error& error) {
    throw Error(ErrorKind::kInvalidArgument, error.what(), "lora_path");
  }
  lock.lock();
  CheckLoadable(name, replace);
  entries_[name] = std::move(entry);
}

void AdapterRegistry::Unload(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) {
    throw Error(ErrorKind::kNotFound, "no adapter is loaded under that name", "lora_name");
  }
  if (!found->second->loaded) RefuseTunedName();
  entries_.erase(found);
}

void AdapterRegistry::AddStored(const std::string& name, const std::filesystem::path& folder,
                                int64_t created) {
  CheckName(name);
  auto entry = std::make_shared<Entry>();
  entry->created = created;
  entry->folder = folder;
  const std::lock_guard lock(mutex_);
  entries_[name] = std::move(entry);
}

bool AdapterRegistry::RemoveStored(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end() || found->second->loaded) return false;
  entries_.erase(found);
  std::erase_if(resident_, [&](const auto& adapter) { return adapter->name == name; });
  return true;
}

std::shared_ptr<const ServedAdapter> AdapterRegistry::Acquire(std::string_view name) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return nullptr;
  const std::shared_ptr<Entry> entry = found->second;
  if (entry->loaded) return entry->loaded;
  lock.unlock();

  std::shared_ptr<const ServedAdapter> adapter;
  try {
    adapter = ReadStored(std::string(name), *entry);
  } catch (const Error&) {
    if (!Describe(name)) return nullptr;  // It was deleted while it was read.
    throw;
  }
  KeepResident(adapter);
  return adapter;
}

bool AdapterRegistry::MustRead(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  return found != entries_.end() && !found->second->loaded && found->second->in_memory.expired();
}

std::shared_ptr<const ServedAdapter> AdapterRegistry::ReadStored(const std::string& name,
                                                                 Entry& entry) {
  const std::lock_guard lock(entry.reading);
  std::shared_ptr<const ServedAdapter> adapter = entry.in_memory.lock();
  if (!adapter) {
    adapter =
        std::make_shared<ServedAdapter>(name, ReadPeftFolder(entry.folder, sites(), max_rank()));
    const std::lock_guard publishing(mutex_);
    entry.in_memory = adapter;
  }
  return adapter;
}

void AdapterRegistry::KeepResident(const std::shared_ptr<const ServedAdapter>& adapter) {
  const std::lock_guard lock(mutex_);
  std::erase(resident_, adapter);
  resident_.push_back(adapter);
  if (std::ssize(resident_) > rules_.max_resident) resident_.erase(resident_.begin());
}

std::optional<ListedModel> AdapterRegistry::Describe(std::string_view name) const {
  const std::lock_guard lock(mutex_);
  const auto found = entries_.find(name);
  if (found == entries_.end()) return std::nullopt;
  return ListedModel{found->first, found->second->created, rules_.base_names.front()};
}

std::vector<ListedModel> AdapterRegistry::List() const {
  const std::lock_guard lock(mutex_);
  std::vector<ListedModel> models;
  models.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) {
    models.push_back({name, entry->created, rules_.base_names.front()});
  }
  return models;
}

}  // namespace nibble
