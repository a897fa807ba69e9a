// Host helpers for the launchers: errors, the device and launches.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/driver.h"
#include "cuda/launchers.h"

namespace trajkern::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that the next call starts clean
  throw std::runtime_error(std::string("CUDA error in a trajkern kernel: ") + cudaGetErrorString(status));
}

// Restores the thread's context, not its device: selecting device 0 in a thread that had no context would create one
// there, which takes several hundred megabytes of a GPU that the program never uses.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : previous_(current_context()) { check(cudaSetDevice(device)); }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (current_context() != previous_) set_current_context(previous_);
  }

 private:
  Context previous_;
};

struct Launch {
  dim3 grid;
  int threads;
  int shared_bytes;
  Stream stream;
  bool cooperative = false;
};

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), const Launch& shape, const Arguments&... arguments) {
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(shape.stream);
  config.attrs = &cooperative;
  config.numAttrs = shape.cooperative ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

inline int multiprocessor_count(int device) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device));
  return count;
}

// Whether the current device runs the form of `kernel` that was compiled for Turing, as a newer one can.
template <class Kernel>
bool is_turing_code(Kernel kernel) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion < 80;
}

// Lets `kernel` use `shared_bytes` on the current device, and returns how many of its blocks fit on a multiprocessor.
template <class Kernel>
int reserve(Kernel kernel, int threads, int shared_bytes) {
  int blocks = 0;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return blocks;
}

}  // namespace trajkern::cuda
