#include "engine/checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <string_view>
#include <utility>

#include "engine/base/error.h"
#include "engine/checkpoint/input_file.h"
#include "engine/checkpoint/json_node.h"

namespace nibble {
namespace {

static_assert(std::endian::native == std::endian::little, "elements are used as they are stored");

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

size_t ElementBytes(const JsonNode& dtype) {
  static constexpr std::pair<std::string_view, size_t> kSizes[] = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
      {"U16", 2},  {"I16", 2}, {"F16", 2}, {"BF16", 2},    {"U32", 4},
      {"I32", 4},  {"F32", 4}, {"U64", 8}, {"I64", 8},     {"F64", 8}};
  for (const auto& [name, size] : kSizes) {
    if (name == dtype.String()) return size;
  }
  dtype.RefuseChoice("integers and floats of 8 to 64 bits");
}

std::string ReadHeaderText(const InputFile& file) {
  uint64_t size = 0;
  file.Read(0, sizeof(size), &size);
  if (size > kMaxHeaderBytes) {
    throw Error(ErrorKind::kBadModel,
                file.path().string() +
                    " is not a safetensors file; if it is a Git LFS pointer, run `git lfs pull`");
  }
  std::string text(size, '\0');
  file.Read(sizeof(size), size, text.data());
  return text;
}

Tensor ParseTensorEntry(const std::string& name, const JsonNode& entry,
                        const std::shared_ptr<const InputFile>& file, size_t data_offset) {
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  Tensor tensor{.name = name, .dtype = entry["dtype"].String(), .file = file};
  tensor.size_bytes = ElementBytes(entry["dtype"]);
  if (!entry["shape"].is_list()) entry["shape"].Refuse("must be a list");
  for (const JsonNode& extent : entry["shape"].Items()) {
    tensor.shape.push_back(extent.Integer(0, kLargest));
    if (__builtin_mul_overflow(tensor.size_bytes, tensor.shape.back(), &tensor.size_bytes)) {
      tensor.Refuse("has a size that overflows");
    }
  }

  const std::vector<JsonNode> offsets = entry["data_offsets"].Items();
  if (offsets.size() != 2) entry["data_offsets"].Refuse("must be a pair of integers");
  const size_t begin = offsets[0].Integer(0, kLargest);
  const size_t end = offsets[1].Integer(begin, kLargest);
  if (end - begin != tensor.size_bytes) {
    tensor.Refuse("has " + std::to_string(end - begin) + " bytes, but " + tensor.dtype + " " +
                  FormatShape(tensor.shape) + " takes " + std::to_string(tensor.size_bytes));
  }
  if (end > file->size() - data_offset) {
    tensor.Refuse("ends past the end of the file, which is truncated; download it again");
  }
  tensor.file_offset = data_offset + begin;
  return tensor;
}

// The format demands that the tensors fill the rest of the file, without gap or overlap.
void CheckTensorsTile(const std::map<std::string, Tensor>& tensors, const InputFile& file,
                      size_t data_offset) {
  std::vector<const Tensor*> in_order;
  for (const auto& [name, tensor] : tensors) {
    if (tensor.size_bytes > 0) in_order.push_back(&tensor);
  }
  std::sort(in_order.begin(), in_order.end(),
            [](const Tensor* a, const Tensor* b) { return a->file_offset < b->file_offset; });
  size_t end = data_offset;
  for (const Tensor* tensor : in_order) {
    if (tensor->file_offset < end) tensor->Refuse("overlaps another");
    if (tensor->file_offset > end) tensor->Refuse("follows a gap");
    end += tensor->size_bytes;
  }
  if (end != file.size()) {
    throw Error(ErrorKind::kBadModel, file.path().string() + " has bytes after its last tensor");
  }
}

}  // namespace

std::string FormatShape(const TensorShape& shape) {
  std::string text;
  for (const int64_t extent : shape) text += (text.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + text + "]";
}

void Tensor::Read(size_t offset, size_t size, void* out) const {
  if (offset > size_bytes || size > size_bytes - offset) Refuse("is read past its end");
  file->Read(file_offset + offset, size, out);
}

std::shared_ptr<const uint8_t> Tensor::Map() const { return file->Map(file_offset, size_bytes); }

DType Tensor::FloatType() const {
  if (dtype == "F32") return DType::kF32;
  if (dtype == "F16") return DType::kF16;
  if (dtype == "BF16") return DType::kBF16;
  Refuse("is " + dtype + ", but must be F32, F16 or BF16");
}

void Tensor::ReadFloats(size_t first, size_t count, float* out) const {
  const DType type = FloatType();
  if (type == DType::kF32) return Read(first * sizeof(float), count * sizeof(float), out);
  std::vector<uint16_t> stored(count);
  Read(first * sizeof(uint16_t), count * sizeof(uint16_t), stored.data());
  if (type == DType::kF16) {
    for (size_t i = 0; i < count; ++i) out[i] = F16ToFloat(stored[i]);
  } else {
    for (size_t i = 0; i < count; ++i) out[i] = BF16ToFloat(stored[i]);
  }
}

std::vector<float> Tensor::ToFloats() const {
  std::vector<float> values(size_bytes / SizeOf(FloatType()));
  ReadFloats(0, values.size(), values.data());
  return values;
}

void Tensor::Refuse(const std::string& problem) const {
  throw Error(ErrorKind::kBadModel, file->path().string() + ": tensor " + name + " " + problem);
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : path_(path) {
  const auto file = std::make_shared<const InputFile>(path);
  const std::string text = ReadHeaderText(*file);
  const size_t data_offset = sizeof(uint64_t) + text.size();
  const JsonNode header = JsonNode::Parse(text, "the header of " + path.string());
  for (const std::string& name : header.Keys()) {
    const JsonNode entry = header[name];
    if (name == "__metadata__") {
      for (const std::string& key : entry.Keys()) metadata_[key] = entry[key].String();
    } else {
      tensors_[name] = ParseTensorEntry(name, entry, file, data_offset);
    }
  }
  CheckTensorsTile(tensors_, *file, data_offset);
}

const Tensor& SafetensorsFile::Get(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    throw Error(ErrorKind::kBadModel, path_.string() + ": tensor " + name + " is missing");
  }
  return found->second;
}

}  // namespace nibble
