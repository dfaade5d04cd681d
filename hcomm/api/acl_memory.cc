// Allocation, copies and virtual memory.
#include <algorithm>

#include "acl/acl.h"
#include "hcomm/api/acl_arguments.h"
#include "hcomm/api/boundary.h"
#include "hcomm/hcomm_res.h"
#include "transport/device/allocations.h"
#include "transport/device/arena.h"
#include "transport/device/context.h"
#include "transport/device/free_space.h"
#include "transport/device/gpu_memory.h"
#include "transport/device/host_memory.h"
#include "transport/device/memory_tasks.h"
#include "transport/device/oom_injection.h"
#include "transport/device/virtual_memory.h"

namespace hcclx {
namespace {

// The header names the first six.
constexpr int kLastMemAttr = 17;
constexpr size_t kPadding = 32;

absl::Status CheckEnum(const char* name, int value, int last) {
  if (value >= 0 && value <= last) return absl::OkStatus();
  return AclError(ACL_ERROR_INVALID_PARAM, name, " is ", value, "; it must be from 0 to ", last);
}

absl::Status CheckZero(const char* name, uint64_t value) {
  if (value == 0) return absl::OkStatus();
  return AclError(ACL_ERROR_INVALID_PARAM, name, " is ", value, "; it is reserved and must be 0");
}

absl::Status CheckAllocation(void** result, size_t size) {
  HCCLX_ACL_REQUIRE(result);
  if (size == 0) return AclError(ACL_ERROR_INVALID_PARAM, "size is 0");
  return RequireContext();
}

absl::Status CheckWrite(void* destination, size_t room, size_t count) {
  HCCLX_ACL_REQUIRE(destination);
  if (count > room) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID, "count ", count, " exceeds the destination's ",
                    room, " bytes");
  }
  HCCLX_RETURN_IF_ERROR(RequireContext());
  return CheckBuffer("the destination", destination, count);
}

absl::Status CheckCopy(void* destination, size_t room, const void* source, size_t count,
                       aclrtMemcpyKind kind) {
  HCCLX_ACL_REQUIRE(source);
  HCCLX_RETURN_IF_ERROR(CheckEnum("kind", kind, ACL_MEMCPY_INTER_DEVICE_TO_DEVICE));
  HCCLX_RETURN_IF_ERROR(CheckWrite(destination, room, count));
  return CheckBuffer("the source", source, count);
}

// Null on the host, and for a thread with no context.
Gpu* CurrentGpu() {
  const ThreadBinding& binding = ThisThreadsBinding();
  return binding.live() ? binding.context->gpu() : nullptr;
}

absl::StatusOr<void*> Allocate(size_t bytes, GpuSpace space) {
  Gpu* gpu = CurrentGpu();
  return gpu == nullptr ? ArenaAllocate(bytes) : GpuAllocate(*gpu, bytes, space);
}

absl::Status Register(absl::StatusOr<void*> allocated, size_t size, void** pointer) {
  HCCLX_ASSIGN_OR_RETURN(*pointer, std::move(allocated));
  AddAllocation(*pointer, size, AllocationKind::kBlock, [data = *pointer] {
    if (!GpuFree(data)) ArenaFree(data).IgnoreError();
  });
  return absl::OkStatus();
}

absl::Status Free(void* pointer) {
  HCCLX_ACL_REQUIRE(pointer);
  HCCLX_RETURN_IF_ERROR(RemoveAllocation(pointer, AllocationKind::kBlock));
  if (DevicesAreGpus()) CollectGpuMemory();
  return absl::OkStatus();
}

absl::StatusOr<Gpu::Room> FreeRoom() {
  if (Gpu* gpu = CurrentGpu()) {
    CollectGpuMemory();
    return gpu->FreeRoom();
  }
  const HostMemory memory = ReadHostMemory();
  return Gpu::Room{memory.available, memory.total};
}

}  // namespace

extern "C" {

aclError aclrtMalloc(void** pointer, size_t size, aclrtMemMallocPolicy policy) {
  return AclCall(__func__, [&]() -> absl::Status {
    // Higher bits are hints about bandwidth and access.
    HCCLX_RETURN_IF_ERROR(CheckEnum("policy", policy & 0xff, ACL_MEM_MALLOC_HUGE1G_ONLY_P2P));
    HCCLX_RETURN_IF_ERROR(CheckAllocation(pointer, size));
    HCCLX_RETURN_IF_ERROR(CheckInjectedAllocatorOom(ThisThreadsBinding().context->device()));
    // Ascend chips pad too, so a small overrun by the host hits no neighbour. The max stops a wrap.
    const size_t padded = std::max(size, RoundUp(size, kPadding) + kPadding);
    return Register(Allocate(padded, GpuSpace::kCard), size, pointer);
  });
}

aclError aclrtMallocHost(void** pointer, size_t size) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(CheckAllocation(pointer, size));
    return Register(Allocate(size, GpuSpace::kPinned), size, pointer);
  });
}

aclError aclrtFree(void* pointer) {
  return AclCall(__func__, [&] { return Free(pointer); });
}

aclError aclrtFreeHost(void* pointer) {
  return AclCall(__func__, [&] { return Free(pointer); });
}

int32_t HcommMemAlloc(void** pointer, size_t size) {
  return HcclCall(__func__, [&]() -> absl::Status {
    if (pointer == nullptr || size == 0) return Error(HCCL_E_PARA, "ptr is null or size is 0");
    return Register(
        CurrentGpu() == nullptr ? ArenaAllocateAligned(size) : Allocate(size, GpuSpace::kCard),
        size, pointer);
  });
}

int32_t HcommMemFree(void* pointer) {
  return HcclCall(__func__, [&] {
    const absl::Status freed = pointer == nullptr ? absl::OkStatus() : Free(pointer);
    return freed.ok() ? freed : Error(HCCL_E_PARA, freed.message());
  });
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t count, aclrtMemcpyKind kind) {
  return AclCall(__func__, [&]() -> absl::Status {
    if (count == 0) return absl::OkStatus();
    HCCLX_RETURN_IF_ERROR(CheckCopy(to, room, from, count, kind));
    return CopyOn(CurrentGpu(), to, from, count);
  });
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t count,
                          aclrtMemcpyKind kind, aclrtStream handle) {
  return AclCall(__func__, [&]() -> absl::Status {
    if (count == 0) return absl::OkStatus();
    HCCLX_RETURN_IF_ERROR(CheckCopy(to, room, from, count, kind));
    HCCLX_ASSIGN_OR_RETURN(Stream* const stream, StreamForTask(handle));
    return EnqueueCopy(*stream, to, from, count);
  });
}

aclError aclrtMemset(void* to, size_t room, int32_t value, size_t count) {
  return AclCall(__func__, [&]() -> absl::Status {
    if (count == 0) return absl::OkStatus();
    HCCLX_RETURN_IF_ERROR(CheckWrite(to, room, count));
    return FillOn(CurrentGpu(), to, static_cast<uint8_t>(value), count);
  });
}

aclError aclrtMemsetAsync(void* to, size_t room, int32_t value, size_t count, aclrtStream handle) {
  return AclCall(__func__, [&]() -> absl::Status {
    if (count == 0) return absl::OkStatus();
    HCCLX_RETURN_IF_ERROR(CheckWrite(to, room, count));
    HCCLX_ASSIGN_OR_RETURN(Stream* const stream, StreamForTask(handle));
    return EnqueueFill(*stream, to, static_cast<uint8_t>(value), count);
  });
}

aclError aclrtGetMemInfo(aclrtMemAttr attribute, size_t* free_bytes, size_t* total_bytes) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(free_bytes);
    HCCLX_ACL_REQUIRE(total_bytes);
    HCCLX_RETURN_IF_ERROR(CheckEnum("attr", attribute, kLastMemAttr));
    HCCLX_RETURN_IF_ERROR(RequireContext());
    HCCLX_ASSIGN_OR_RETURN(const Gpu::Room memory,
                           attribute <= ACL_HBM_MEM_NORMAL ? FreeRoom() : Gpu::Room{});
    *free_bytes = memory.available;
    *total_bytes = memory.total;
    return absl::OkStatus();
  });
}

aclError aclrtReserveMemAddress(void** address, size_t size, size_t alignment, void* expected,
                                uint64_t flags) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_RETURN_IF_ERROR(CheckAllocation(address, size));
    if (alignment != 0 && kHugePageBytes % alignment != 0) {
      return AclError(ACL_ERROR_INVALID_PARAM, "alignment is ", alignment, "; pass 0 for 2 MiB");
    }
    if (flags > 1)
      return AclError(ACL_ERROR_INVALID_PARAM, "flags is ", flags, "; it must be 0 or 1");
    HCCLX_ASSIGN_OR_RETURN(*address, ReserveRange(size, expected));
    return absl::OkStatus();
  });
}

aclError aclrtReleaseMemAddress(void* address) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(address);
    return ReleaseRange(address);
  });
}

aclError aclrtMallocPhysical(aclrtDrvMemHandle* handle, size_t size,
                             const aclrtPhysicalMemProp* properties, uint64_t flags) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(properties);
    HCCLX_RETURN_IF_ERROR(CheckZero("flags", flags));
    HCCLX_RETURN_IF_ERROR(CheckAllocation(handle, size));
    HCCLX_ASSIGN_OR_RETURN(const uint32_t devices, DeviceCount());
    if (properties->location.type == ACL_MEM_LOCATION_TYPE_DEVICE &&
        properties->location.id >= devices) {
      return AclError(ACL_ERROR_RT_INVALID_DEVICEID, "there is no device ",
                      properties->location.id);
    }
    HCCLX_ASSIGN_OR_RETURN(*handle, AllocatePhysical(size));
    return absl::OkStatus();
  });
}

aclError aclrtFreePhysical(aclrtDrvMemHandle handle) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(handle);
    return FreePhysical(handle);
  });
}

aclError aclrtMapMem(void* address, size_t size, size_t offset, aclrtDrvMemHandle handle,
                     uint64_t flags) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(address);
    HCCLX_ACL_REQUIRE(handle);
    HCCLX_RETURN_IF_ERROR(CheckZero("offset", offset));
    HCCLX_RETURN_IF_ERROR(CheckZero("flags", flags));
    return MapPhysical(address, size, handle);
  });
}

aclError aclrtUnmapMem(void* address) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(address);
    return UnmapPhysical(address);
  });
}

aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp* properties,
                                          aclrtMemGranularityOptions option, size_t* granularity) {
  return AclCall(__func__, [&]() -> absl::Status {
    HCCLX_ACL_REQUIRE(properties);
    HCCLX_ACL_REQUIRE(granularity);
    HCCLX_RETURN_IF_ERROR(CheckEnum("option", option, ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED));
    *granularity = kHugePageBytes;
    return absl::OkStatus();
  });
}

}  // extern "C"
}  // namespace hcclx
