// Stands in for the part of CUDA's header that the kernels and launchers use.
#pragma once

#include <math.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "emulator.h"

#define CUDART_VERSION 13000
#define __global__
#define __host__
#define __device__
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) int4 {
  int x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

namespace emulator {

template <class To, class From>
To copy_bits(const From& from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

template <class T>
const LaneData* share(unsigned mask, T value) {
  if (mask != ~0u) fail("only whole warps are emulated");
  return exchange(copy_bits<LaneData>(value));
}

inline std::map<void*, size_t> shared_limits;

}  // namespace emulator

inline void __syncthreads() { emulator::sync_block(); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::copy_bits<T>(emulator::share(mask, value)[lane % 32]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flip) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ flip);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane >= delta ? lane - delta : lane);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const emulator::LaneData* lanes = emulator::share(mask, predicate);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned{lanes[lane].words[0] != 0} << lane;
  return ballot;
}

// Fibers switch only at barriers, so this is atomic; their shuffled order varies who comes first.
inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }
inline void atomicMax(unsigned* address, unsigned value) { *address = *address < value ? value : *address; }

inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}

template <class T>
T __ldg(const T* address) {
  emulator::count_read(address, sizeof(T));
  return *address;
}
template <class T>
T __ldcg(const T* address) {
  return __ldg(address);
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __float_as_uint(float value) { return emulator::copy_bits<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return emulator::copy_bits<float>(bits); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorInvalidDevice };
enum { cudaDevAttrMultiProcessorCount, cudaFuncAttributeMaxDynamicSharedMemorySize, cudaLaunchAttributeCooperative };
using cudaStream_t = void*;

struct cudaLaunchAttribute {
  int id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid configuration argument";
}
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  if (posix_memalign(memory, 256, bytes)) emulator::fail("out of memory");
  return cudaSuccess;
}
inline cudaError_t cudaMemset(void* memory, int byte, size_t bytes) {
  return std::memset(memory, byte, bytes), cudaSuccess;
}
inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }

// As from CUDA 12 on, selecting a device creates its context.
inline cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= emulator::kDevices) return cudaErrorInvalidDevice;
  emulator::current_context = &emulator::emulated_gpu.selections[device];
  ++*emulator::current_context;
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, int, int device) {
  if (device < 0 || device >= emulator::kDevices) return cudaErrorInvalidDevice;
  return *value = emulator::kMultiprocessors, cudaSuccess;
}

struct cudaFuncAttributes {
  int ptxVersion;
};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel) {
  return attributes->ptxVersion = emulator::emulated_gpu.compute_capability, cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, int, int bytes) {
  // After Turing, sm_86 has the least.
  if (bytes > (emulator::is_turing() ? 64 : 99) * 1024) return cudaErrorInvalidConfiguration;
  emulator::shared_limits[reinterpret_cast<void*>(kernel)] = bytes;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return *blocks = emulator::kBlocksPerMultiprocessor, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const dim3 grid = config->gridDim;
  const unsigned threads = config->blockDim.x;
  const bool cooperative = config->numAttrs > 0;
  const size_t shared_limit = emulator::shared_limits.emplace(reinterpret_cast<void*>(kernel), 48 * 1024).first->second;
  if (grid.x == 0 || grid.y == 0 || grid.y > 65535 || threads > 1024 || threads % 32 ||
      config->dynamicSmemBytes > shared_limit ||
      (cooperative && grid.x * grid.y > emulator::kMultiprocessors * emulator::kBlocksPerMultiprocessor)) {
    return cudaErrorInvalidConfiguration;
  }
  emulator::run_grid(grid, threads, config->dynamicSmemBytes, cooperative, [&] { kernel(arguments...); });
  return cudaSuccess;
}
