#include "engine/checkpoint/gguf/file.h"

#include <spdlog/fmt/fmt.h>
#include <spdlog/fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "engine/base/error.h"
#include "engine/base/gguf_names.h"
#include "engine/checkpoint/gguf/blocks.h"
#include "engine/checkpoint/input_file.h"
#include "engine/checkpoint/tensor_store.h"

namespace nibble {
namespace {

// Each is at least ten times what a real model has.
constexpr size_t kMaxGgufHeaderBytes = 256 << 20;
constexpr size_t kMaxGgufEntries = 1 << 16;  // Keys, or tensors.
constexpr size_t kMaxGgufArraySize = 1 << 23;
constexpr size_t kMaxGgufNameBytes = 1 << 10;
constexpr size_t kMaxGgufAlignment = 1 << 24;

constexpr size_t kMaxGgufAxes = 4;
constexpr uint32_t kGgufString = 8;
constexpr uint32_t kGgufArray = 9;
// Of a value, by its type; for a string, of its length.
constexpr std::array<size_t, 13> kGgufValueBytes = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

// Reads a header's fields in order, through a buffer.
class GgufCursor {
 public:
  GgufCursor(const InputFile& file, size_t position) : file_(file), position_(position) {}

  size_t position() const { return position_; }

  [[noreturn]] void Refuse(const std::string& problem) const {
    throw Error(ErrorKind::kBadModel, file_.path().string() + " " + problem);
  }

  void Expect(uint64_t size) const {
    if (size > file_.size() - position_) {
      Refuse("ends within its header, so it is truncated or corrupt; download it again");
    }
    if (size > kMaxGgufHeaderBytes - position_) Refuse("has a header of more than 256 MiB");
  }

  void Skip(uint64_t size) {
    Expect(size);
    position_ += size;
  }

  template <typename T>
  T Number() {
    T number;
    std::memcpy(&number, Bytes(sizeof(T)), sizeof(T));
    return number;
  }

  template <typename T = uint64_t>
  size_t Count(size_t max, const char* what) {
    const auto count = Number<T>();
    if (count > max) Refuse(fmt::format("claims {} {}, but at most {} are read", count, what, max));
    return count;
  }

  std::string Text(uint64_t size) { return {Bytes(size), size}; }
  std::string String() { return Text(Number<uint64_t>()); }
  std::string Name() { return Text(Count(kMaxGgufNameBytes, "bytes in a name")); }

  nlohmann::json Scalar(uint32_t type) {
    switch (type) {
      // clang-format off
      case 0: return Number<uint8_t>();
      case 1: return Number<int8_t>();
      case 2: return Number<uint16_t>();
      case 3: return Number<int16_t>();
      case 4: return Number<uint32_t>();
      case 5: return Number<int32_t>();
      case 6: return Number<float>();
      case 7: return Number<uint8_t>() != 0;
      case kGgufString: return String();
      case 10: return Number<uint64_t>();
      case 11: return Number<int64_t>();
      case 12: return Number<double>();
      // clang-format on
      default:
        Refuse("has a value of the unknown type " + std::to_string(type));
    }
  }

  // Arrays may nest in the format, but do in no model.
  GgufArray SkipArray() {
    GgufArray array{Number<uint32_t>(), Count(kMaxGgufArraySize, "elements"), position_};
    if (array.element_type >= kGgufValueBytes.size() || array.element_type == kGgufArray) {
      Refuse(fmt::format("has an array of type {}, which is not supported", array.element_type));
    }
    if (array.element_type == kGgufString) {
      for (size_t i = 0; i < array.count; ++i) Skip(Number<uint64_t>());
    } else {
      Skip(array.count * kGgufValueBytes[array.element_type]);
    }
    return array;
  }

 private:
  const char* Bytes(uint64_t size) {
    constexpr size_t kBufferBytes = 64 << 10;
    const size_t begin = position_;
    Skip(size);
    if (position_ > buffer_begin_ + buffer_.size()) {
      buffer_begin_ = begin;
      buffer_.resize(std::min<size_t>(std::max<size_t>(size, kBufferBytes), file_.size() - begin));
      file_.Read(begin, buffer_.size(), buffer_.data());
    }
    return buffer_.data() + (begin - buffer_begin_);
  }

  const InputFile& file_;
  size_t position_;
  size_t buffer_begin_ = 0;
  std::string buffer_;
};

void CheckGgufSignature(GgufCursor& cursor) {
  if (cursor.Text(4) != "GGUF") {
    cursor.Refuse("is not a GGUF file; if it is a Git LFS pointer, run `git lfs pull`");
  }
  const auto version = cursor.Number<uint32_t>();
  if (version == 2 || version == 3) return;
  if (version != 0 && version % (1 << 24) == 0) {
    cursor.Refuse("is big-endian, which is not supported");
  }
  cursor.Refuse(fmt::format("is of GGUF version {}, but must be of 2 or 3", version));
}

JsonNode ReadGgufMetadata(GgufCursor& cursor, size_t num_keys, const std::string& origin,
                          std::map<std::string, GgufArray>& arrays) {
  auto values = std::make_shared<nlohmann::json>(nlohmann::json::object());
  for (size_t i = 0; i < num_keys; ++i) {
    const std::string key = cursor.Name();
    if (values->contains(key)) cursor.Refuse("has the key " + key + " twice");
    const auto type = cursor.Number<uint32_t>();
    if (type == kGgufArray) arrays[key] = cursor.SkipArray();
    (*values)[key] = type == kGgufArray ? nlohmann::json::array() : cursor.Scalar(type);
  }
  return JsonNode::Of(std::move(values), origin);
}

// Its offset still counts from the start of the data.
Tensor ReadGgufTensorEntry(GgufCursor& cursor, const std::shared_ptr<const InputFile>& file) {
  Tensor tensor{.name = cursor.Name(), .file = file};
  tensor.shape.resize(cursor.Count<uint32_t>(kMaxGgufAxes, "axes in a tensor"));
  if (tensor.shape.empty()) tensor.Refuse("has no axes");
  size_t size = 1;
  for (auto extent = tensor.shape.rbegin(); extent != tensor.shape.rend(); ++extent) {
    *extent = cursor.Number<int64_t>();
    if (*extent < 0 || __builtin_mul_overflow(size, *extent, &size)) {
      tensor.Refuse("has a size that overflows");
    }
  }
  const auto type_id = cursor.Number<uint32_t>();
  const GgufType* type = FindGgufType(type_id);
  if (type == nullptr) tensor.Refuse(DescribeUnservedGgufType(type_id));
  tensor.dtype = type->name;
  if (tensor.shape.back() % type->block_cols != 0) {
    tensor.Refuse(fmt::format("has rows of {}, which are not whole blocks of {}",
                              tensor.shape.back(), tensor.dtype));
  }
  if (__builtin_mul_overflow(size / type->block_cols, type->block_bytes, &tensor.size_bytes)) {
    tensor.Refuse("has a size that overflows");
  }
  tensor.file_offset = cursor.Number<uint64_t>();
  return tensor;
}

size_t ReadGgufAlignment(const JsonNode& setting) {
  const size_t alignment = setting.present() ? setting.Integer(1, kMaxGgufAlignment) : 32;
  if (!std::has_single_bit(alignment)) setting.Refuse("must be a power of two");
  return alignment;
}

void PlaceGgufTensors(std::vector<Tensor>& tensors, size_t header_bytes, size_t alignment) {
  const size_t data_offset = (header_bytes + alignment - 1) / alignment * alignment;
  std::sort(tensors.begin(), tensors.end(),
            [](const Tensor& a, const Tensor& b) { return a.file_offset < b.file_offset; });
  size_t end = 0;
  for (Tensor& tensor : tensors) {
    const size_t room = tensor.file->size() - std::min(data_offset, tensor.file->size());
    if (tensor.file_offset % alignment != 0) tensor.Refuse("is not aligned");
    if (tensor.file_offset < end) tensor.Refuse("overlaps another");
    if (tensor.file_offset > room || tensor.size_bytes > room - tensor.file_offset) {
      tensor.Refuse("ends past the end of the file, which is truncated; download it again");
    }
    end = tensor.file_offset + tensor.size_bytes;
    tensor.file_offset += data_offset;
  }
}

// Returns the part's metadata, and adds its arrays and tensors to those given.
JsonNode ReadGgufPart(const std::shared_ptr<const InputFile>& file, bool has_data,
                      std::map<std::string, GgufArray>& arrays,
                      std::map<std::string, Tensor>& tensors) {
  GgufCursor cursor(*file, 0);
  CheckGgufSignature(cursor);
  const size_t num_tensors = cursor.Count(kMaxGgufEntries, "tensors");
  const size_t num_keys = cursor.Count(kMaxGgufEntries, "keys");
  JsonNode metadata = ReadGgufMetadata(cursor, num_keys, file->path(), arrays);
  std::vector<Tensor> entries(num_tensors);
  for (Tensor& entry : entries) entry = ReadGgufTensorEntry(cursor, file);
  if (has_data) {
    PlaceGgufTensors(entries, cursor.position(), ReadGgufAlignment(metadata["general.alignment"]));
  }
  for (const Tensor& entry : entries) {
    if (!tensors.emplace(entry.name, entry).second) entry.Refuse("is there twice");
  }
  return metadata;
}

// A merged file keeps the keys, with a count of 0.
void CheckGgufPartNumber(const JsonNode& metadata, int64_t index, int64_t num_parts) {
  const auto number = [&](const char* key) {
    return metadata[key].present() ? metadata[key].Integer(0, kMaxGgufEntries) : 0;
  };
  if (number("split.no") == index && std::max<int64_t>(number("split.count"), 1) == num_parts) {
    return;
  }
  metadata.Refuse(fmt::format(
      "is part {} of {}, but is not named so; parts are named like x-00001-of-00002.gguf",
      number("split.no") + 1, std::max<int64_t>(number("split.count"), 1)));
}

}  // namespace

std::optional<std::filesystem::path> FindGgufModel(const std::filesystem::path& path) {
  if (IsGgufFile(path)) return path;
  if (TensorStore::IsIn(path)) return std::nullopt;
  std::vector<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(path, ignored)) {
    names.push_back(entry.path().filename());
  }
  const std::vector<std::string> models = GgufModelsAmong(names);
  if (models.empty()) return std::nullopt;
  if (models.size() == 1) return path / models[0];
  throw Error(ErrorKind::kBadModel, fmt::format("{} holds several GGUF models; name one of {}",
                                                path.string(), fmt::join(models, ", ")));
}

GgufFile::GgufFile(const std::filesystem::path& path, Extent extent)
    : extent_(extent),
      first_part_(std::make_shared<const InputFile>(GgufParts(path)[0])),
      metadata_(JsonNode::Of(nullptr, path)) {
  const std::vector<std::string> parts = GgufParts(path);
  metadata_ = ReadGgufPart(first_part_, has_data(), arrays_, tensors_);
  CheckGgufPartNumber(metadata_, 0, std::ssize(parts));
  for (int i = 1; i < std::ssize(parts); ++i) {
    std::map<std::string, GgufArray> unused;
    const auto part = std::make_shared<const InputFile>(parts[i]);
    CheckGgufPartNumber(ReadGgufPart(part, has_data(), unused, tensors_), i, std::ssize(parts));
  }
}

const std::filesystem::path& GgufFile::path() const { return first_part_->path(); }

const GgufArray* GgufFile::FindArray(const std::string& key, bool of_strings) const {
  if (metadata_[key].missing()) return nullptr;
  const auto found = arrays_.find(key);
  if (found == arrays_.end() || (found->second.element_type == kGgufString) != of_strings) {
    metadata_[key].Refuse(of_strings ? "must be an array of strings"
                                     : "must be an array of numbers");
  }
  return &found->second;
}

std::vector<std::string> GgufFile::Strings(const std::string& key) const {
  const GgufArray* array = FindArray(key, /*of_strings=*/true);
  if (array == nullptr) return {};
  GgufCursor cursor(*first_part_, array->file_offset);
  std::vector<std::string> strings(array->count);
  for (std::string& string : strings) string = cursor.String();
  return strings;
}

std::vector<double> GgufFile::Numbers(const std::string& key) const {
  const GgufArray* array = FindArray(key, /*of_strings=*/false);
  if (array == nullptr) return {};
  GgufCursor cursor(*first_part_, array->file_offset);
  std::vector<double> numbers(array->count);
  for (double& number : numbers) {
    const nlohmann::json value = cursor.Scalar(array->element_type);
    number = value.is_boolean() ? static_cast<double>(value.get<bool>()) : value.get<double>();
  }
  return numbers;
}

}  // namespace nibble
