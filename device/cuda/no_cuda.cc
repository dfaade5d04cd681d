// Takes the place of cuda/ in a build without the CUDA toolkit.
#include "device/gpu.h"

namespace hcclx::device {

absl::StatusOr<int> GpuCount() {
  return AclError(ACL_ERROR_RT_NO_DEVICE,
                  "HCCLX_DEVICE=cuda, but this hcclx was built without the CUDA toolkit; put nvcc "
                  "on PATH and rebuild, or unset HCCLX_DEVICE to use host devices");
}

absl::StatusOr<Device*> OpenGpu(int /*ordinal*/, Duration /*timeout*/) {
  return GpuCount().status();
}

}  // namespace hcclx::device
