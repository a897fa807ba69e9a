// Host helpers for the launchers: errors, the device, launches and workspace.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/launchers.h"

namespace trajkern::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, so that the next call starts clean
  throw std::runtime_error(std::string("CUDA error in a trajkern kernel: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device));  // also binds the context in a thread that has not used CUDA yet
  }
  DeviceGuard(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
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

// Lets `kernel` use `shared_bytes` on the current device, and returns how many of its blocks fit on a multiprocessor.
template <class Kernel>
int reserve(Kernel kernel, int threads, int shared_bytes) {
  int blocks = 0;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes));
  return blocks;
}

// Hands out pieces of the caller's workspace. Over a null workspace it only measures.
class Arena {
 public:
  explicit Arena(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}

  template <class T>
  T* take(int64_t count) {
    used_ = round_up(used_, 256);
    T* piece = reinterpret_cast<T*>(base_ + used_);
    used_ += count * sizeof(T);
    return piece;
  }
  int64_t used() const { return used_; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
};

}  // namespace trajkern::cuda
