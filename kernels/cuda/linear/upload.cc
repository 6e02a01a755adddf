#include "kernels/cuda/linear/upload.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace nibble::cuda {
namespace {

constexpr size_t kPieceBytes = 2 << 20;

// Some whole tiles of one matrix, laid out for the journey as values, scales, offsets and zero
// points.
struct Piece {
  const WeightUpload* upload;
  int begin;
  int end;

  size_t NumGroups() const {
    return static_cast<size_t>(end - begin) *
           upload->source->format().NumGroups(upload->matrix.cols);
  }
  size_t ValueBytes() const {
    return (end - begin) * upload->source->format().RowBytes(upload->matrix.cols);
  }
  size_t NumOffsets() const { return upload->source->format().has_offsets ? NumGroups() : 0; }
  size_t Bytes() const {
    return ValueBytes() + (NumGroups() + NumOffsets()) * sizeof(float) + NumGroups();
  }
  WeightRows RowsAt(uint8_t* base) const {
    auto* scales = reinterpret_cast<float*>(base + ValueBytes());
    float* offsets = scales + NumGroups();
    return {base, scales, reinterpret_cast<uint8_t*>(offsets + NumOffsets()), offsets};
  }
};

std::vector<Piece> CutIntoPieces(std::span<const WeightUpload> uploads) {
  std::vector<Piece> pieces;
  for (const WeightUpload& upload : uploads) {
    const size_t tile_bytes = Piece{&upload, 0, kTileRows}.Bytes();
    const int step = std::max<size_t>(kPieceBytes / tile_bytes, 1) * kTileRows;
    for (int begin = 0; begin < upload.matrix.rows; begin += step) {
      pieces.push_back({&upload, begin, std::min(begin + step, upload.matrix.rows)});
    }
  }
  return pieces;
}

}  // namespace

void UploadWeights(std::span<const WeightUpload> uploads, int num_threads) {
  const std::vector<Piece> pieces = CutIntoPieces(uploads);
  size_t room = 0;
  for (const Piece& piece : pieces) room = std::max(room, (piece.Bytes() + 255) / 256 * 256);
  num_threads = std::min<int>(num_threads, pieces.size());
  const PinnedArray<uint8_t> host = MakePinnedArray<uint8_t>(room * num_threads);
  const DeviceArray<uint8_t> device = MakeDeviceArray<uint8_t>(room * num_threads);

  std::atomic<size_t> next = 0;
  const auto work = [&](size_t offset) {
    const Stream stream = MakeStream();
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const Piece& piece = pieces[i];
      const WeightSource& source = *piece.upload->source;
      source.ReadRows(piece.begin, piece.end, piece.RowsAt(&host[offset]));
      Check(cudaMemcpyAsync(&device[offset], &host[offset], piece.Bytes(), cudaMemcpyHostToDevice,
                            stream.get()),
            "copying weights");
      PackRows(stream.get(), source.format(), piece.RowsAt(&device[offset]), piece.begin, piece.end,
               piece.upload->matrix);
      Check(cudaStreamSynchronize(stream.get()), "packing weights");
    }
  };
  std::vector<std::future<void>> workers;
  workers.reserve(num_threads);
  for (int i = 0; i < num_threads; ++i)
    workers.push_back(std::async(std::launch::async, work, i * room));
  for (std::future<void>& worker : workers) worker.get();
}

}  // namespace nibble::cuda
