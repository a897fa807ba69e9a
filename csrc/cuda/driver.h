// The two driver calls that the runtime has no form of. The test emulator replaces this file.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace trajkern::cuda {

using Context = void*;

// Looked up on first use, so that the module imports on a machine without a driver.
inline void* driver_function(const char* name) {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("CUDA error in a trajkern kernel: no driver provides ") + name);
  return function;
}

// Null in a thread that has no context.
inline Context current_context() {
  static const auto get = reinterpret_cast<int (*)(Context*)>(driver_function("cuCtxGetCurrent"));
  Context context = nullptr;
  get(&context);
  return context;
}

inline void set_current_context(Context context) {
  static const auto set = reinterpret_cast<int (*)(Context)>(driver_function("cuCtxSetCurrent"));
  set(context);
}

}  // namespace trajkern::cuda
