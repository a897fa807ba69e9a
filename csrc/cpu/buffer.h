// Aligned memory for packed weights and for scratch rows.
#pragma once

#ifdef _WIN32
#include <malloc.h>
#else
#include <sys/mman.h>
#endif

#include <cstdlib>
#include <memory>
#include <new>

#include "cpu/target.h"
#include "cpu/thread_local.h"

namespace trajkern::cpu {

// Its contents start undefined.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(int64_t count) { reserve(count); }

  // Loses the contents if it has to grow.
  T* reserve(int64_t count) {
    if (data_ && count <= count_) return data();
    const size_t bytes = greater<size_t>(count * sizeof(T), 1);
#ifdef _WIN32
    void* memory = _aligned_malloc(bytes, 64);
    if (!memory) throw std::bad_alloc();
#else
    constexpr size_t kHugePage = 2 << 20;
    void* memory = nullptr;
    if (posix_memalign(&memory, bytes < kHugePage ? 64 : kHugePage, bytes)) throw std::bad_alloc();
#endif
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    data_.reset(static_cast<T*>(memory));
    count_ = count;
    return data();
  }

  T* data() const { return data_.get(); }

 private:
  struct Free {
#ifdef _WIN32
    void operator()(T* memory) const { _aligned_free(memory); }
#else
    void operator()(T* memory) const { std::free(memory); }
#endif
  };
  std::unique_ptr<T, Free> data_;
  int64_t count_ = 0;
};

// Rows of words, with room for whole panels, an odd number of cache lines apart so that they do not share cache sets.
template <class T>
struct Rows {
  T* data;
  int64_t pitch;

  Rows(Buffer<T>& buffer, int64_t count, int64_t width) : pitch(round_up(width, kPanel) + 16) {
    static_assert(sizeof(T) == sizeof(Word));
    data = buffer.reserve(count * pitch);
  }
  T* operator[](int64_t row) const { return data + row * pitch; }
};

}  // namespace trajkern::cpu
