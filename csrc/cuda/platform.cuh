// All that the kernels take from CUDA. tests/emulator has a twin of this file that runs them on the
// host, so nothing else under cuda/ may call CUDA itself.
#pragma once

#include <cuda_pipeline.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

namespace l1sel::cuda {

constexpr int kWarp = 32, kBlock = 256;

// With more than two blocks to a multiprocessor, spilled registers cost more than the overlap
// gains.
#define L1SEL_KERNEL __global__ __launch_bounds__(kBlock, 2)
#define L1SEL_DEVICE __device__ __forceinline__
#define L1SEL_OUTLINED __device__ __noinline__

L1SEL_DEVICE int thread_index() { return threadIdx.x; }
L1SEL_DEVICE int block_index() { return blockIdx.x; }
L1SEL_DEVICE void sync_block() { __syncthreads(); }
L1SEL_DEVICE void sync_warp() { __syncwarp(); }
L1SEL_DEVICE double shuffle_xor(double value, int by) { return __shfl_xor_sync(~0u, value, by); }
L1SEL_DEVICE unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }
L1SEL_DEVICE int count_bits(unsigned bits) { return __popc(bits); }
L1SEL_DEVICE int lowest_bit(unsigned bits) { return __ffs(bits) - 1; }
template <class T> L1SEL_DEVICE T fetch_add(T* to, T value) { return atomicAdd(to, value); }

// Sixteen bytes from global to shared memory, there after finish_copies().
L1SEL_DEVICE void start_copy(void* to, const void* from) { __pipeline_memcpy_async(to, from, 16); }
L1SEL_DEVICE void finish_copies() { __pipeline_commit(), __pipeline_wait_prior(0); }

L1SEL_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.L2 [%0];" ::"l"(address));
}

// Makes this block's writes visible to the others, and theirs to it.
L1SEL_DEVICE void fence() { __threadfence(); }

L1SEL_DEVICE void wait_for(const unsigned* counter, unsigned target) {
  while (*static_cast<const volatile unsigned*>(counter) < target) __nanosleep(40);
}

// The block's one T.
template <class T> L1SEL_DEVICE T& block_shared() {
  __shared__ T storage;
  return storage;
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed: ") + cudaGetErrorString(status));
}

// How many blocks of `kernel` the device runs at once.
template <class Argument> int resident_blocks(void (*kernel)(Argument), int device) {
  int processors = 0, each = 0;
  check(cudaSetDevice(device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, kBlock, 0));
  return processors * each;
}

// Cooperative, because blocks wait for each other.
template <class Argument>
void launch(void (*kernel)(Argument), int blocks, Argument argument, void* stream) {
  void* arguments[] = {&argument};
  check(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(kernel), blocks, kBlock, arguments, 0,
                                    static_cast<cudaStream_t>(stream)));
}

}  // namespace l1sel::cuda
