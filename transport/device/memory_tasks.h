// Copying and filling in stream order. With pageable memory, which the caller is free to reuse at
// once, these return only when the task is done.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/status.h"
#include "transport/device/stream.h"

namespace hcclx {

absl::Status EnqueueCopy(Stream& stream, void* to, const void* from, size_t bytes);
absl::Status EnqueueFill(Stream& stream, void* to, uint8_t value, size_t bytes);

}  // namespace hcclx
