// TRAJKERN_THREAD_LOCAL(Type, name) declares a thread_local variable whose type has a destructor.
#pragma once

#if defined(__MINGW32__) && !defined(__clang__)
#include <cxxabi.h>

namespace trajkern::cpu {

// On Windows, GCC frees a thread's variables before it runs their destructors (GCC bug 80816), so they go on the heap.
template <class T>
T& until_thread_exit() {
  struct Holder {
    T value;
  };
  Holder* const holder = new Holder;
  abi::__cxa_thread_atexit([](void* held) { delete static_cast<Holder*>(held); }, holder, nullptr);
  return holder->value;
}

}  // namespace trajkern::cpu

#define TRAJKERN_THREAD_LOCAL(Type, name) thread_local auto& name = until_thread_exit<Type>()
#else
#include <type_traits>

#define TRAJKERN_THREAD_LOCAL(Type, name) thread_local std::remove_cv_t<Type> name  // which lets Type be an array
#endif
