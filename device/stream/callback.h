// User functions in a stream: run by its worker, or by a user thread that has subscribed to it.
#pragma once

#include <cstdint>

#include "acl/acl_rt.h"
#include "base/clock.h"
#include "base/status.h"
#include "device/stream/stream.h"

namespace hcclx::device {

absl::Status LaunchHostFunction(Stream& stream, aclrtHostFunc function, void* argument);

// `thread` is a pthread_t. All of one thread's streams must be on one device.
absl::Status Subscribe(uint64_t thread, const Stream& stream, int32_t device);
absl::Status Unsubscribe(uint64_t thread, const Stream& stream);
void ForgetSubscription(const Stream& stream);

// If `block`, later tasks wait until the subscribed thread has run the function.
absl::Status LaunchCallback(Stream& stream, aclrtCallback function, void* argument, bool block);

// Runs the calling thread's next callback.
absl::Status ProcessReport(Deadline deadline);

}  // namespace hcclx::device
