#include "cpu/formula.h"

#include <algorithm>
#include <stdexcept>

#include "cpu/buffer.h"
#include "cpu/threads.h"

namespace trajkern::cpu {
namespace {

using namespace formula;

// Some tens of microseconds of work.
constexpr int64_t kValuesPerTask = 1 << 16;

// Finds the operation first, so that each has loops of its own, which the compiler can vectorise.
template <int kOperation = 0>
void for_each_element(const Instruction& step, double* out, const double* a, const double* b) {
  if constexpr (kOperation < kRound) {
    if (step.operation != kOperation) return for_each_element<kOperation + 1>(step, out, a, b);
  }
  const int width = step.out.width;
  const double first_a = a[0], first_b = b[0];
  if (step.b.width == 1 && step.a.width == width) {
    for (int i = 0; i < width; ++i) out[i] = element(kOperation, a[i], first_b);
  } else if (step.a.width == 1) {
    for (int i = 0; i < width; ++i) out[i] = element(kOperation, first_a, b[i]);
  } else {
    for (int i = 0; i < width; ++i) out[i] = element(kOperation, a[i], b[i]);
  }
}

// Eight independent chains, in an order that depends only on the width.
template <int kOperation>
double reduce(const double* a, int width, double start) {
  constexpr int kLanes = 8;
  double lanes[kLanes];
  std::fill_n(lanes, kLanes, start);
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = element(kOperation, lanes[lane], a[i + lane]);
  }
  for (; i < width; ++i) start = element(kOperation, start, a[i]);
  for (const double lane : lanes) start = element(kOperation, start, lane);
  return start;
}

// The values above the last one that is kept come in their own order, and then as many copies of that as are needed.
void top(const double* a, int width, double* out, int count) {
  TRAJKERN_THREAD_LOCAL(Buffer<uint32_t>, buffer);
  uint32_t* keys = buffer.reserve(width);
  std::transform(a, a + width, keys, [](double value) { return descending_key(value); });
  std::nth_element(keys, keys + count - 1, keys + width);
  const uint32_t last = keys[count - 1];
  int kept = 0;
  for (int i = 0; i < width; ++i) {
    out[kept] = a[i];
    kept += descending_key(a[i]) < last;
  }
  std::fill(out + kept, out + count, value_of_key(last));
}

void run_row(const Program& program, const Array* arrays, int64_t row, double* scratch) {
  const auto at = [&](Operand x) { return x.offset < 0 ? program.constants + ~x.offset : scratch + x.offset; };
  for (int counter = 0; counter < program.length; ++counter) {
    const Instruction& step = program.code[counter];
    const double *a = at(step.a), *b = at(step.b);
    double* out = scratch + step.out.offset;
    switch (step.operation) {
      case kSum:
        *out = reduce<kAdd>(a, step.a.width, 0);
        break;
      case kLargest:
        *out = reduce<kMaximum>(a, step.a.width, -kInfinity);
        break;
      case kTop:
        top(a, step.a.width, out, step.out.width);
        break;
      case kCountAtMost:
        *out = count_at_most(a, step.a.width, *b);
        break;
      case kSlice:
        std::copy_n(a + step.index, step.out.width, out);
        break;
      case kJoin:
        std::copy_n(b, step.b.width, std::copy_n(a, step.a.width, out));
        break;
      case kLoad:
        load(arrays[step.index], row, out, step.out.width, 0, 1);
        break;
      case kGather:
        load(arrays[step.index], *a, out, step.out.width, 0, 1);
        break;
      case kStore:
        store(arrays[step.index], row, a, step.a.width, 0, 1);
        break;
      default:
        for_each_element(step, out, a, b);
    }
  }
}

bool widths_agree(const Instruction& step, const std::vector<int>& array_widths) {
  const int64_t out = step.out.width, a = step.a.width, b = step.b.width;
  const int array = static_cast<size_t>(step.index) < array_widths.size() ? array_widths[step.index] : 0;
  switch (step.operation) {
    case kSum:
    case kLargest:
    case kCountAtMost:
      return true;
    case kTop:
      return out <= a;
    case kSlice:
      return step.index >= 0 && step.index + out <= a;
    case kJoin:
      return out == a + b;
    case kLoad:
    case kGather:
      return out == array;
    case kStore:
      return a == array;
    default:
      return step.operation >= 0 && step.operation <= kRound && out == greater(a, b) && (a == b || a * b == out);
  }
}

}  // namespace

void check_formula(const Program& program, int64_t constant_count, const std::vector<int>& array_widths) {
  const auto fits = [&](Operand x) {
    const int64_t width = x.width;
    return width > 0 && (x.offset < 0 ? ~x.offset + width <= constant_count : x.offset + width <= program.scratch_size);
  };
  for (int counter = 0; counter < program.length; ++counter) {
    const Instruction& step = program.code[counter];
    const auto is_apart = [&](Operand x) {
      return x.offset < 0 || x.offset + x.width <= step.out.offset || step.out.offset + step.out.width <= x.offset;
    };
    if (step.out.offset < 0 || !fits(step.out) || !fits(step.a) || !fits(step.b) || !is_apart(step.a) ||
        !is_apart(step.b) || !widths_agree(step, array_widths)) {
      throw std::invalid_argument("a formula's instruction does not fit its memory or its arrays");
    }
  }
}

void run_formula(const Program& program, const Array* arrays, int64_t batch, int threads) {
  int64_t values = 1;
  for (int counter = 0; counter < program.length; ++counter) values += 16 + program.code[counter].out.width;
  const int64_t rows = ceil_div(kValuesPerTask, values);
  parallel_for(threads_for(threads, 4.0 * batch * values), ceil_div(batch, rows), [&](int64_t task, int) {
    TRAJKERN_THREAD_LOCAL(Buffer<double>, buffer);
    double* scratch = buffer.reserve(program.scratch_size);
    for (int64_t row = task * rows; row < lesser(batch, (task + 1) * rows); ++row) {
      run_row(program, arrays, row, scratch);
    }
  });
}

}  // namespace trajkern::cpu
