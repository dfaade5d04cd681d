#include "test/device/cuda/simulator/kernels.h"

namespace {

struct Index {
  unsigned x;
};
thread_local Index blockIdx, threadIdx, gridDim;

}  // namespace

#include "device/cuda/kernel.cu"  // NOLINT(bugprone-suspicious-include)

namespace hcclx::simulator {

void RunKernel(int type, unsigned blocks, unsigned threads,
               const device::cuda::ReduceArguments& arguments) {
  using namespace device::cuda;  // NOLINT(google-build-using-namespace)
  static constexpr decltype(&hcclx_reduce_0) kAll[kKernels] = {
      hcclx_reduce_0, hcclx_reduce_1, hcclx_reduce_2,  hcclx_reduce_3,
      hcclx_reduce_4, hcclx_reduce_5, hcclx_reduce_6,  hcclx_reduce_7,
      hcclx_reduce_8, hcclx_reduce_9, hcclx_reduce_10, hcclx_reduce_11};
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kAll[type](arguments);
  }
}

}  // namespace hcclx::simulator
