// Checks every array's dtype and shape, so that no call can read out of bounds.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "cpu/dispatch.h"

namespace trajkern::cpu::bindings {

namespace py = pybind11;

using Shape = std::initializer_list<int64_t>;

// Keeps every index along one row within 32 bits, and a query's codes wider than one bit.
constexpr int64_t kMaxWidth = 1 << 22;
// More than any machine can start, and few enough that multiples of it fit 32 bits.
constexpr int kMaxThreads = 1 << 16;

template <class T>
const T* checked(const py::array& array, Shape shape) {
  if (!py::isinstance<py::array_t<T, py::array::c_style>>(array) ||
      reinterpret_cast<uintptr_t>(array.data()) % alignof(T) ||
      !std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim())) {
    throw std::invalid_argument("an array has the wrong dtype, shape or layout for this kernel");
  }
  return static_cast<const T*>(array.data());
}

inline Values values(const py::array& array, Shape shape) {
  if (array.itemsize() == sizeof(double)) return {checked<double>(array, shape), true};
  return {checked<float>(array, shape), false};
}

inline int64_t extent(const py::array& array, int axis) {
  if (axis >= array.ndim()) throw std::invalid_argument("an array has too few axes for this kernel");
  return array.shape(axis);
}

inline int within(int64_t size, int64_t least, int64_t most) {
  if (size < least || size > most) {
    throw std::invalid_argument("a size of " + std::to_string(size) + " is outside the kernel's range, " +
                                std::to_string(least) + " to " + std::to_string(most));
  }
  return size;
}

inline int size(const py::array& array, int axis, int64_t least = 1, int64_t most = kMaxWidth) {
  return within(extent(array, axis), least, most);
}

inline void check_threads(int threads) {
  if (threads > kMaxThreads) throw std::invalid_argument("a kernel cannot use " + std::to_string(threads) + " threads");
}

// Never a converted copy, which would not outlive the call.
inline py::array array_in(const py::tuple& arrays, size_t i) {
  if (!py::isinstance<py::array>(arrays[i])) throw std::invalid_argument("a kernel's inputs must be arrays");
  return arrays[i];
}

inline const Target& find_target(const std::string& name) {
  for (const Target* target : available_targets()) {
    if (name == target->name) return *target;
  }
  throw std::invalid_argument("this processor or this build has no " + name);
}

}  // namespace trajkern::cpu::bindings
