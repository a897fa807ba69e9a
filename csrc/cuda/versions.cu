// The versions that decide whether the kernels can load. Neither call creates a context.
#include "cuda/launch.cuh"

namespace trajkern::cuda {

int toolkit_version() { return CUDART_VERSION; }

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version));
  return version;
}

}  // namespace trajkern::cuda
