// Thin wrappers for the instructions that CUDA C++ does not expose. Shared memory is addressed by
// its 32-bit offset.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/dtype.h"

namespace nibble::cuda {

constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

// ---- 16-bit floats, two to a register; T is half or nv_bfloat16. ----

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, half>;

// Calls `visit` with a value of the device type that `type` names.
template <typename Visit>
void WithType(DType type, Visit visit) {
  if (type == DType::kF16) return visit(half{});
  return visit(nv_bfloat16{});
}

template <typename T>
__device__ inline uint32_t PackPair(float low, float high) {
  uint32_t pair;
  if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ inline float2 UnpackPair(uint32_t pair) {
  if constexpr (kIsHalf<T>) return __half22float2(reinterpret_cast<const half2&>(pair));
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
}

// ---- Tensor cores of sm_80. ----

// d[16][8] += a[16][16] * b[16][8], where d points at four registers.
template <typename T>
__device__ inline void Mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NIBBLE_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])             \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    NIBBLE_MMA("f16");
  } else {
    NIBBLE_MMA("bf16");
  }
#undef NIBBLE_MMA
}

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices; lane i gives the address of row i % 8 of matrix i / 8.
__device__ inline void LoadMatrices(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

__device__ inline void LoadMatricesTransposed(uint32_t (&out)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(address)
               : "memory");
}

// A barrier among `threads` threads of the block; id 0 belongs to __syncthreads.
__device__ inline void SyncSome(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// ---- Signals between blocks, in global memory. ----

__device__ inline void StoreSignal(int* signal, int value) {
  asm volatile("st.relaxed.gpu.global.s32 [%0], %1;" ::"l"(signal), "r"(value) : "memory");
}

// What the signal's writer had made visible is visible after this.
__device__ inline int AcquireSignal(const int* signal) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(signal) : "memory");
  return value;
}

// ---- Asynchronous copies of sm_80, 16 bytes a thread. ----

// Writes zeros, and reads nothing, unless `valid`.
__device__ inline void CopyAsync(uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
__device__ inline void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Bulk copies of sm_90 and the barriers that they complete on. ----

__device__ inline void InitBarrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Makes this thread's writes to shared memory visible to bulk copies and wgmma.
__device__ inline void FenceAsyncProxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void Arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives, and makes the phase also wait for `bytes` of bulk copies.
__device__ inline void ArriveExpecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Returns once the phase of this parity has completed. On a new barrier, parity 1 has.
__device__ inline void AwaitPhase(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Addresses and size are multiples of 16.
__device__ inline void BulkCopy(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

// The same for data that is read once, which should not push other data out of L2.
__device__ inline void BulkCopyStreaming(uint32_t to, const void* from, uint32_t bytes,
                                         uint32_t barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

__device__ inline void PrefetchToL2(const void* from, uint32_t bytes) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, policy; }" ::"l"(from),
      "r"(bytes));
}

// The same for data that must outlast what streams through L2 meanwhile. Does nothing before sm_90.
__device__ inline void PrefetchToKeep(const void* from, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// ---- Clusters of sm_90. ----

__device__ inline void ClusterArrive() {
  asm volatile("barrier.cluster.arrive.release;" ::: "memory");
}

// Orders none of this thread's accesses, and so costs nothing.
__device__ inline void ClusterArriveRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// Makes the barriers that this thread initialized usable by the cluster after its next barrier.
__device__ inline void PublishBarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void ClusterWait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// The address of the same place in the shared memory of the cluster's block `rank`.
__device__ inline uint32_t PeerAddress(uint32_t address, int rank) {
  uint32_t peer;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(peer) : "r"(address), "r"(rank));
  return peer;
}

// Stores into another block's shared memory, and counts the 8 bytes on its barrier.
__device__ inline void SendToPeer(uint32_t peer_address, const float2& value,
                                  uint32_t peer_barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1,%2}, [%3];" ::
          "r"(peer_address),
      "f"(value.x), "f"(value.y), "r"(peer_barrier)
      : "memory");
}

__device__ inline float4 LoadFromPeer(uint32_t peer_address) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0,%1,%2,%3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(peer_address)
               : "memory");
  return value;
}

}  // namespace nibble::cuda
