// Argument checks that the acl entry points share.
#pragma once

#include <chrono>
#include <cstdint>

#include "base/clock.h"
#include "base/status.h"
#include "hcomm/context/context.h"
#include "hcomm/fault/oom_injection.h"

namespace hcclx::api {

inline absl::StatusOr<Deadline> DeadlineAfterMs(int32_t timeout_ms,
                                                aclError refusal = ACL_ERROR_RT_PARAM_INVALID) {
  if (timeout_ms == -1) return kNever;
  if (timeout_ms > 0) return After(std::chrono::milliseconds(timeout_ms));
  return AclError(refusal, "the timeout is ", timeout_ms,
                  " ms; it must be positive, or -1 for none");
}

// The stream that a task of the user's is about to go on.
inline absl::StatusOr<device::Stream*> StreamForTask(aclrtStream handle) {
  HCCLX_ASSIGN_OR_RETURN(context::DeviceStream* const stream, context::ResolveOwnStream(handle));
  HCCLX_RETURN_IF_ERROR(fault::CheckInjectedOom(fault::OomHook::kOp, stream->context().device));
  return stream;
}

}  // namespace hcclx::api

#define HCCLX_ACL_REQUIRE(pointer) \
  if ((pointer) == nullptr) return ::hcclx::AclError(ACL_ERROR_INVALID_PARAM, #pointer " is null")
