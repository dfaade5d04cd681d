// Takes the place of cuda/ in a build without the CUDA toolkit.
#include "transport/device/gpu.h"

namespace hcclx {

absl::StatusOr<int> GpuCount() {
  return AclError(ACL_ERROR_RT_NO_DEVICE,
                  "HCCLX_DEVICE=cuda, but this hcclx was built without the CUDA toolkit; put nvcc "
                  "on PATH and rebuild, or unset HCCLX_DEVICE to use host devices");
}

absl::StatusOr<Gpu*> OpenGpu(int /*ordinal*/) { return GpuCount().status(); }

void* SwapCudaContext(void* /*context*/) { return nullptr; }

}  // namespace hcclx
