#pragma once

#include "device/device.h"

namespace hcclx::device {

// What the machine and this process's control groups allow, less a margin for everything else.
// Going past it would not fail but wake the kernel's OOM killer.
MemoryInfo ReadHostMemory();

}  // namespace hcclx::device
