// Devices and contexts.

#include <mutex>
#include <set>
#include <string>

#include "acl/acl.h"
#include "hcomm/api/acl_arguments.h"
#include "hcomm/api/boundary.h"
#include "hcomm/config/settings.h"
#include "hcomm/context/context.h"

namespace hcclx::api {
namespace {

// Callers may hold a name for ever.
struct SocNames {
  const char* Keep(const std::string& name) {
    const std::lock_guard lock(mutex);
    return names.insert(name).first->c_str();
  }

  std::mutex mutex;
  std::set<std::string> names;
};

}  // namespace

extern "C" {

aclError aclrtGetDeviceCount(uint32_t* count) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(count);
    return Assign(*count, context::DeviceCount());
  });
}

// Never null, which hccl_test would dereference. A bad setting fails the next device call instead.
const char* aclrtGetSocName() {
  const char* name = "hcclx-host";
  AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const config::DeviceSettings settings, config::ReadDeviceSettings());
    if (settings.cuda) name = "hcclx-cuda";
    if (!settings.soc_name.empty()) name = ProcessWide<SocNames>().Keep(settings.soc_name);
    return absl::OkStatus();
  });
  return name;
}

aclError aclrtSetDevice(int32_t device) {
  return AclCall(__func__, [&] { return context::SetDevice(device); });
}

aclError aclrtGetDevice(int32_t* device) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(device);
    return Assign(*device, context::CurrentDevice());
  });
}

aclError aclrtResetDevice(int32_t device) {
  return AclCall(__func__, [&] { return context::ResetDevice(device, /*force=*/false); });
}

aclError aclrtResetDeviceForce(int32_t device) {
  return AclCall(__func__, [&] { return context::ResetDevice(device, /*force=*/true); });
}

aclError aclrtSynchronizeDevice() {
  return AclCall(__func__, [] { return context::SynchronizeDevice(kNever); });
}

aclError aclrtSynchronizeDeviceWithTimeout(int32_t timeout_ms) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const Deadline deadline, DeadlineAfterMs(timeout_ms));
    return context::SynchronizeDevice(deadline);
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
    return Assign(*context, context::CreateContext(device));
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    return context::DestroyContext(context);
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    return context::SetCurrentContext(context);
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(context);
    HCCLX_ASSIGN_OR_RETURN(const auto current, context::CurrentContext());
    *context = current->handle;
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace hcclx::api
