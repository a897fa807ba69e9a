// Runs a kernel without Python's lock, in such a way that Ctrl-C and other signals can stop it.
#pragma once

#ifndef _WIN32
#include <pthread.h>
#endif
#include <pybind11/pybind11.h>

#include <future>

#include "cpu/threads.h"

namespace trajkern::cpu::bindings {

// Only there does Python handle signals. The caller holds Python's lock.
inline bool is_main_thread() {
  static unsigned long main_thread = 0;
  if (!main_thread) {
    main_thread = pybind11::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
#ifndef _WIN32
    pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
#endif
  }
  return main_thread == PyThread_get_thread_ident();
}

inline void handle_signals() {
  const pybind11::gil_scoped_acquire acquire;
  if (PyErr_CheckSignals()) throw pybind11::error_already_set();
}

template <class Kernel>
void interruptibly(Kernel kernel) {
  const bool gets_signals = is_main_thread();
  const pybind11::gil_scoped_release release;
  if (!gets_signals) return kernel();
  // A signal's handler has called this, while another kernel waits with its work in this thread's scratch memory.
  if (InterruptCheck::is_active()) return std::async(std::launch::async, kernel).get();
  const InterruptCheck check(handle_signals);
  kernel();
}

}  // namespace trajkern::cpu::bindings
