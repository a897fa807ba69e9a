// Runs a formula in one launch. A block takes one row at a time, and its threads share each instruction's elements.
#include "cuda/knn_candidates.cuh"
#include "cuda/launch.cuh"

namespace trajkern::cuda {
namespace {

using namespace formula;

constexpr int kThreads = 256;
// Enough to fill any GPU, and it bounds the workspace.
constexpr int kMaxBlocks = 1024;
// The scratch memory has the narrowest vectors first. Most instructions read only those, so they are in shared memory.
constexpr int kSharedValues = 4096;
constexpr int kSelectBytes = round_up(sizeof(SelectStorage), 16);

struct Largest {
  __device__ double operator()(double a, double b) const { return element(kMaximum, a, b); }
};

template <class Op>
__device__ void reduce(const double* a, int width, double start, Op op, double* out) {
  for (int i = threadIdx.x; i < width; i += kThreads) start = op(start, a[i]);
  start = block_reduce(start, op);
  if (threadIdx.x == 0) *out = start;
}

// One warp gathers the values, so that they keep their order, and a later sum is the same in every run.
__device__ void top(const double* a, int width, double* out, int count) {
  const unsigned last = kth_smallest<kThreads>(width, count, [&](unsigned i) { return descending_key(a[i]); });
  if (warp_index() != 0) return;
  int kept = 0;
  for (int first = 0; first < width; first += 32) {
    const int i = first + lane_index();
    const bool above = i < width && descending_key(a[i]) < last;
    const unsigned mask = __ballot_sync(kAllLanes, above);
    if (above) out[kept + rank_in(mask)] = a[i];
    kept += __popc(mask);
  }
  for (int i = kept + lane_index(); i < count; i += 32) out[i] = value_of_key(last);
}

__global__ void __launch_bounds__(kThreads)
    formula_kernel(Program program, const __grid_constant__ FormulaArrays arrays, int64_t batch, double* workspace) {
  double* shared = reinterpret_cast<double*>(shared_memory() + kSelectBytes);
  const auto scratch = [&](Operand x) {
    return (x.offset + x.width <= kSharedValues ? shared : workspace + int64_t{blockIdx.x} * program.scratch_size) +
           x.offset;
  };
  const auto at = [&](Operand x) { return x.offset < 0 ? program.constants + ~x.offset : scratch(x); };
  const int first = threadIdx.x;
  for (int64_t row = blockIdx.x; row < batch; row += gridDim.x) {
    for (int counter = 0; counter < program.length; ++counter) {
      const Instruction step = program.code[counter];
      const double *a = at(step.a), *b = at(step.b);
      double* out = scratch(step.out);
      const int width = step.out.width;
      switch (step.operation) {
        case kSum:
          reduce(a, step.a.width, 0, Sum{}, out);
          break;
        case kLargest:
          reduce(a, step.a.width, -kInfinity, Largest{}, out);
          break;
        case kTop:
          top(a, step.a.width, out, width);
          break;
        case kCountAtMost:
          if (first == 0) *out = count_at_most(a, step.a.width, *b);
          break;
        case kSlice:
          for (int i = first; i < width; i += kThreads) out[i] = a[step.index + i];
          break;
        case kJoin:
          for (int i = first; i < width; i += kThreads) out[i] = i < step.a.width ? a[i] : b[i - step.a.width];
          break;
        case kLoad:
          load(arrays.each[step.index], row, out, width, first, kThreads);
          break;
        case kGather:
          load(arrays.each[step.index], *a, out, width, first, kThreads);
          break;
        case kStore:
          store(arrays.each[step.index], row, a, step.a.width, first, kThreads);
          break;
        default:
          for (int i = first; i < width; i += kThreads) {
            out[i] = element(step.operation, a[step.a.width > 1 ? i : 0], b[step.b.width > 1 ? i : 0]);
          }
      }
      __syncthreads();
    }
  }
}

}  // namespace

int64_t formula_workspace_bytes(int scratch_size, int64_t batch) {
  return scratch_size <= kSharedValues ? 0 : lesser<int64_t>(batch, kMaxBlocks) * scratch_size * sizeof(double);
}

void run_formula(int device, const Program& program, const FormulaArrays& arrays, int64_t batch, void* workspace,
                 Stream stream) {
  if (batch == 0) return;
  DeviceGuard guard(device);
  const int shared_bytes = kSelectBytes + lesser(program.scratch_size, kSharedValues) * sizeof(double);
  launch(formula_kernel, {dim3(lesser<int64_t>(batch, kMaxBlocks)), kThreads, shared_bytes, stream}, program, arrays,
         batch, static_cast<double*>(workspace));
}

}  // namespace trajkern::cuda
