// Divides the memory that the caller lends for one call.
#pragma once

#include <cstdlib>
#include <vector>

#include "cuda/launch.cuh"

namespace trajkern::cuda {

// A sanitizer sees only whole allocations, so it would miss an overrun from one part into the next.
inline bool wants_guard_zones() {
#ifdef __SANITIZE_ADDRESS__
  return true;
#else
  static const char* const setting = std::getenv("TRAJKERN_CUDA_GUARD_ZONES");
  return setting && *setting == '1';
#endif
}

// Hands out parts of the workspace. Over a null workspace it only measures. With guard zones, each part is an
// allocation of its own, full of NaNs, and the destructor waits for the device.
class Arena {
 public:
  explicit Arena(void* workspace) : base_(reinterpret_cast<uintptr_t>(workspace)) {}
  Arena(const Arena&) = delete;
  ~Arena() {
    if (!guarded_.empty()) cudaDeviceSynchronize();
    for (void* part : guarded_) cudaFree(part);
  }

  template <class T>
  T* take(int64_t count) {
    const int64_t start = round_up(used_, 256), bytes = count * sizeof(T);
    used_ = start + bytes;
    if (!base_ || !bytes || !wants_guard_zones()) return reinterpret_cast<T*>(base_ + start);
    void*& part = guarded_.emplace_back();
    check(cudaMalloc(&part, bytes));
    check(cudaMemset(part, 0xff, bytes));
    check(cudaDeviceSynchronize());  // torch's streams do not wait for the default one
    return static_cast<T*>(part);
  }
  int64_t used() const { return used_; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
  std::vector<void*> guarded_;
};

}  // namespace trajkern::cuda
