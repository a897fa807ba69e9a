// Exports the kernel that runs formulas.
#pragma once

#include "bindings/cpu/arrays.h"
#include "bindings/cpu/signals.h"
#include "cpu/formula.h"

namespace trajkern::cpu::bindings {

inline formula::Type type_of(const py::array& array) {
  if (py::isinstance<py::array_t<float, 0>>(array)) return formula::kFloat32;
  if (py::isinstance<py::array_t<double, 0>>(array)) return formula::kFloat64;
  if (py::isinstance<py::array_t<int64_t, 0>>(array)) return formula::kInt64;
  if (py::isinstance<py::array_t<bool, 0>>(array)) return formula::kBool;
  throw std::invalid_argument("a formula's arrays must be float32, float64, int64 or bool");
}

// Takes (N,) or (N, width), with any distance between the rows.
inline formula::Array rows_of(const py::array& array) {
  const formula::Type type = type_of(array);
  const int64_t rows = extent(array, 0), item = array.itemsize();
  const bool is_dense = array.ndim() == 1 || (array.ndim() == 2 && (array.shape(1) == 1 || array.strides(1) == item));
  if (rows && (!is_dense || array.strides(0) % item || reinterpret_cast<uintptr_t>(array.data()) % item)) {
    throw std::invalid_argument("an array has the wrong shape or layout for this kernel");
  }
  return {const_cast<void*>(array.data()), rows, array.strides(0) / item, type};
}

inline void run_formula_on(const py::array& code, const py::array& constants, int scratch_size, const py::tuple& given,
                           int64_t batch, int threads) {
  check_threads(threads);
  constexpr int kFields = sizeof(formula::Instruction) / sizeof(int32_t);
  const int length = size(code, 0);
  const int64_t constant_count = extent(constants, 0);
  const formula::Program program{
      reinterpret_cast<const formula::Instruction*>(checked<int32_t>(code, {length, kFields})), length,
      checked<double>(constants, {constant_count}), within(scratch_size, 1, 1 << 30)};
  std::vector<formula::Array> arrays;
  std::vector<int> widths;
  for (size_t i = 0; i < given.size(); ++i) {
    const py::array array = array_in(given, i);
    arrays.push_back(rows_of(array));
    widths.push_back(array.ndim() == 1 ? 1 : size(array, 1, 1, INT32_MAX));
  }
  check_formula(program, constant_count, widths);
  for (const formula::Instruction* step = program.code; step < program.code + length; ++step) {
    const bool stores = step->operation == formula::kStore;
    if ((stores || step->operation == formula::kLoad) && arrays[step->index].rows != batch) {
      throw std::invalid_argument("a formula's inputs and outputs must have the same number of rows");
    }
    if (stores && !array_in(given, step->index).writeable()) throw std::invalid_argument("an output is read-only");
  }
  interruptibly([&] { run_formula(program, arrays.data(), within(batch, 0, INT32_MAX), threads); });
}

inline void bind_formula(py::module_& module) { module.def("run_formula", run_formula_on); }

}  // namespace trajkern::cpu::bindings
