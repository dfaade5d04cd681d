// Streams and callbacks.

#include "acl/acl.h"
#include "hccl/hcclx.h"
#include "hcomm/api/acl_arguments.h"
#include "hcomm/api/boundary.h"
#include "transport/device/callback.h"
#include "transport/device/context.h"

namespace hcclx {
namespace {

absl::Status Create(aclrtStream* stream) {
  HCCLX_ACL_REQUIRE(stream);
  HCCLX_ASSIGN_OR_RETURN(*stream, CreateStream());
  return absl::OkStatus();
}

absl::Status Synchronize(aclrtStream handle, Deadline deadline) {
  // Every small collective comes this way.
  Stream* stream = handle != nullptr && ThisThreadsBinding().live() ? PeekStream(handle) : nullptr;
  if (stream == nullptr) [[unlikely]] {
    HCCLX_ASSIGN_OR_RETURN(stream, ResolveStream(handle));
  }
  if (stream->WaitFor(stream->enqueued(), deadline)) [[likely]]
    return stream->TakeError();
  return AclError(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT,
                  "the stream still had queued work at the timeout");
}

absl::StatusOr<Stream*> StreamForFunction(aclrtStream handle) {
  HCCLX_ASSIGN_OR_RETURN(Stream* const stream, StreamForTask(handle));
  if (!stream->polled()) return stream;
  return AclError(ACL_ERROR_RT_PARAM_INVALID,
                  "a polled stream runs no functions; use one from aclrtCreateStream");
}

}  // namespace

extern "C" {

aclError aclrtCreateStream(aclrtStream* stream) {
  return AclCall(__func__, [&] { return Create(stream); });
}

aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t /*priority*/,
                                     uint32_t /*flag*/) {
  return AclCall(__func__, [&] { return Create(stream); });
}

HcclResult HcclxCreatePolledStream(aclrtStream* stream) {
  return HcclCall(__func__, [&]() -> absl::Status {
    HCCLX_REQUIRE(stream);
    HCCLX_ASSIGN_OR_RETURN(*stream, CreateStream(/*polled=*/true));
    return absl::OkStatus();
  });
}

aclError aclrtDestroyStream(aclrtStream stream) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(stream);
    return DestroyStream(stream, /*force=*/false);
  });
}

aclError aclrtDestroyStreamForce(aclrtStream stream) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(stream);
    return DestroyStream(stream, /*force=*/true);
  });
}

[[gnu::flatten]] aclError aclrtSynchronizeStream(aclrtStream stream) {
  return AclCall(__func__, [&] { return Synchronize(stream, kNever); });
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout_ms) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const Deadline deadline, DeadlineAfterMs(timeout_ms));
    return Synchronize(stream, deadline);
  });
}

aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus* status) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(status);
    HCCLX_ASSIGN_OR_RETURN(Stream* const stream, ResolveStream(handle));
    stream->Prod();
    *status = stream->idle() ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
    return absl::OkStatus();
  });
}

aclError aclrtSetStreamFailureMode(aclrtStream handle, uint64_t mode) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(DeviceStream* const stream, ResolveStream(handle));
    return stream->SetFailureMode(mode);
  });
}

aclError aclrtLaunchHostFunc(aclrtStream handle, aclrtHostFunc function, void* argument) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(function);
    HCCLX_ASSIGN_OR_RETURN(Stream* const stream, StreamForFunction(handle));
    return LaunchHostFunction(*stream, function, argument);
  });
}

aclError aclrtLaunchCallback(aclrtCallback function, void* argument, aclrtCallbackBlockType block,
                             aclrtStream handle) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(function);
    if (block != ACL_CALLBACK_NO_BLOCK && block != ACL_CALLBACK_BLOCK) {
      return AclError(ACL_ERROR_INVALID_PARAM, static_cast<int>(block), " is not a block type");
    }
    HCCLX_ASSIGN_OR_RETURN(Stream* const stream, StreamForFunction(handle));
    return LaunchCallback(*stream, function, argument, block == ACL_CALLBACK_BLOCK);
  });
}

aclError aclrtSubscribeReport(uint64_t thread, aclrtStream handle) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(DeviceStream* const stream, ResolveStream(handle));
    return Subscribe(thread, *stream, stream->context().device());
  });
}

aclError aclrtUnSubscribeReport(uint64_t thread, aclrtStream handle) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(Stream* const stream, ResolveStream(handle));
    return Unsubscribe(thread, *stream);
  });
}

aclError aclrtProcessReport(int32_t timeout_ms) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(const Deadline deadline,
                           DeadlineAfterMs(timeout_ms, ACL_ERROR_INVALID_PARAM));
    return ProcessReport(deadline);
  });
}

}  // extern "C"
}  // namespace hcclx
