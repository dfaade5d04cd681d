// Devices and contexts.

#include "acl/acl.h"
#include "base/settings.h"
#include "hcomm/api/acl_arguments.h"
#include "hcomm/api/boundary.h"
#include "transport/device/context.h"

namespace hcclx {

extern "C" {

aclError aclrtGetDeviceCount(uint32_t* count) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(count);
    HCCLX_ASSIGN_OR_RETURN(*count, DeviceCount());
    return absl::OkStatus();
  });
}

// Never null, which hccl_test would dereference. A bad setting fails the next device call instead.
const char* aclrtGetSocName() {
  DeviceSettings settings;
  AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(settings, ReadDeviceSettings());
    return absl::OkStatus();
  });
  if (settings.emulate == Chip::kAscend910B) return "Ascend910B";
  if (settings.emulate == Chip::kAscend950) return "Ascend950";
  return settings.cuda ? "hcclx-cuda" : "hcclx-host";
}

aclError aclrtSetDevice(int32_t device) {
  return AclCall(__func__, [&] { return SetDevice(device); });
}

aclError aclrtGetDevice(int32_t* device) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(device);
    HCCLX_ASSIGN_OR_RETURN(*device, CurrentDevice());
    return absl::OkStatus();
  });
}

aclError aclrtResetDevice(int32_t device) {
  return AclCall(__func__, [&] { return ResetDevice(device, /*force=*/false); });
}

aclError aclrtResetDeviceForce(int32_t device) {
  return AclCall(__func__, [&] { return ResetDevice(device, /*force=*/true); });
}

aclError aclrtSynchronizeDevice() {
  return AclCall(__func__, [] { return SynchronizeDevice(kNever); });
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t timeout_ms) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const Deadline deadline, DeadlineAfterMs(timeout_ms));
    return SynchronizeDevice(deadline);
  });
}

aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode mode) {
  return AclCall(__func__, [&]() -> absl::Status {
    if (mode == ACL_RT_OVERFLOW_MODE_INFNAN) return absl::OkStatus();
    if (mode == ACL_RT_OVERFLOW_MODE_SATURATION) {
      return AclError(ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
                      "floats always overflow to infinity here; saturation is not supported");
    }
    return AclError(ACL_ERROR_RT_PARAM_INVALID, static_cast<int>(mode), " is not an overflow mode");
  });
}

aclError aclrtGetRunMode(aclrtRunMode* mode) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(mode);
    *mode = ACL_HOST;
    return absl::OkStatus();
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t device) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    HCCLX_ASSIGN_OR_RETURN(*context, CreateContext(device));
    return absl::OkStatus();
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    return DestroyContext(context);
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    return SetCurrentContext(context);
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    HCCLX_ASSIGN_OR_RETURN(const auto current, CurrentContext());
    *context = current->handle();
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace hcclx
