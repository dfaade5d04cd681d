#include "device/memory/virtual_memory.h"

#include <sys/mman.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "base/handle_table.h"
#include "base/lifetime.h"
#include "device/memory/allocations.h"
#include "device/memory/arena.h"
#include "device/memory/capacity.h"
#include "device/memory/free_space.h"
#include "device/memory/protected_memory.h"

namespace hcclx::device {
namespace {

constexpr int kReservation = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
// More than any address space, and little enough that rounding it up cannot wrap.
constexpr size_t kTooLarge = size_t{1} << 60;

struct Physical {
  ~Physical() {
    if (data) WithdrawWithin({data.get(), bytes});
  }

  std::shared_ptr<std::byte> data;  // Null if it is another process's.
  std::optional<Import> import;
  size_t bytes = 0;
  uint64_t offset = 0;  // In its process's arena.
  aclrtMemLocation location = {};
};

struct AddressSpace {
  bool AnyMappingIn(uintptr_t begin, uintptr_t end) const {
    auto last = mappings.lower_bound(end);
    if (last == mappings.begin()) return false;
    --last;
    return last->first + last->second->bytes > begin;
  }

  bool Reserved(uintptr_t begin, size_t bytes) const {
    auto range = ranges.upper_bound(begin);
    if (range == ranges.begin()) return false;
    --range;
    return begin - range->first < range->second && bytes <= range->second - (begin - range->first);
  }

  std::atomic<bool> any_mapped{false};
  std::mutex mutex;
  std::map<uintptr_t, size_t> ranges;
  std::map<uintptr_t, std::shared_ptr<Physical>> mappings;
};

absl::StatusOr<size_t> WholeHugePages(size_t bytes) {
  if (bytes < kTooLarge) return RoundUp(bytes, kHugePageBytes);
  return AclError(ACL_ERROR_RT_MEMORY_ALLOCATION, bytes, " bytes exceed the address space");
}

absl::Status UnknownHandle() {
  return AclError(ACL_ERROR_RT_PARAM_INVALID, "the memory handle is unknown, or has been freed");
}

}  // namespace

absl::StatusOr<std::byte*> ReserveAddresses(size_t bytes, void* wanted) {
  const size_t slack = wanted == nullptr ? kHugePageBytes : 0;
  void* mapped = mmap(wanted, bytes + slack, PROT_NONE, kReservation, -1, 0);
  if (mapped == MAP_FAILED)
    return SystemError(absl::StrCat("reserving ", bytes, " bytes of addresses"));
  auto* begin = static_cast<std::byte*>(mapped);
  const size_t head = RoundUp(AddressNumber(begin), kHugePageBytes) - AddressNumber(begin);
  if (wanted != nullptr && (mapped != wanted || head != 0)) {
    munmap(mapped, bytes);
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    "the expected address is taken, or is not a multiple of 2 MiB");
  }
  if (head > 0) munmap(begin, head);
  if (slack > head) munmap(begin + head + bytes, slack - head);
  return begin + head;
}

absl::Status MapFile(void* address, size_t bytes, int fd, uint64_t offset) {
  if (mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
           static_cast<off_t>(offset)) == MAP_FAILED) {
    return SystemError("mapping device memory");
  }
  // A core dump would fill every hole of the file.
  madvise(address, bytes, MADV_DONTDUMP);
  madvise(address, bytes, MADV_DONTFORK);
  return absl::OkStatus();
}

absl::StatusOr<void*> ReserveRange(size_t bytes, void* wanted) {
  HCCLX_ASSIGN_OR_RETURN(bytes, WholeHugePages(bytes));
  HCCLX_ASSIGN_OR_RETURN(std::byte* const given, ReserveAddresses(bytes, wanted));
  std::byte* address = given;
  if (ChecksEnabled()) {
    if (absl::Status reserved = Assign(address, ReserveAddresses(bytes)); !reserved.ok()) {
      munmap(given, bytes);
      return reserved;
    }
    AddProtectedRange(given, {address, bytes});
  }
  AddressSpace& space = ProcessWide<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  space.ranges.emplace(AddressNumber(address), bytes);
  AddDeviceAddresses(address, bytes);
  return given;
}

absl::Status ReleaseRange(void* address) {
  AddressSpace& space = ProcessWide<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  const auto range = space.ranges.find(AddressNumber(address));
  if (range == space.ranges.end()) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID, "the address is not the start of a reserved range");
  }
  if (space.AnyMappingIn(range->first, range->first + range->second)) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    "the range still has memory mapped; call aclrtUnmapMem first");
  }
  RemoveDeviceAddresses(address);
  RemoveProtectedRange(address);
  munmap(address, range->second);
  space.ranges.erase(range);
  return absl::OkStatus();
}

absl::StatusOr<aclrtDrvMemHandle> AllocatePhysical(size_t bytes, aclrtMemLocation location) {
  const auto physical = std::make_shared<Physical>();
  HCCLX_ASSIGN_OR_RETURN(physical->bytes, WholeHugePages(bytes));
  const auto allocate = [&] { return ArenaAllocate(physical->bytes, /*huge_aligned=*/true); };
  HCCLX_ASSIGN_OR_RETURN(physical->data,
                         location.type == ACL_MEM_LOCATION_TYPE_DEVICE
                             ? AllocateWithinCapacity(location.id, physical->bytes, allocate)
                             : allocate());
  physical->offset = *ArenaOffsetOf(physical->data.get(), physical->bytes);
  physical->location = location;
  return HandleTable<Physical>::Add(physical);
}

absl::StatusOr<ExportToken> ExportPhysical(aclrtDrvMemHandle handle, bool check_pids) {
  const std::shared_ptr<Physical> physical = HandleTable<Physical>::Find(handle);
  if (!physical) return UnknownHandle();
  if (physical->import) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    "imported memory cannot be exported; pass on its shareable handle instead");
  }
  return Export({physical->data.get(), physical->bytes}, physical->data, physical->location,
                check_pids);
}

absl::StatusOr<aclrtDrvMemHandle> ImportPhysical(ExportToken token, aclrtMemLocation location) {
  HCCLX_ASSIGN_OR_RETURN(Import import, OpenExport(token));
  if (import.bytes % kHugePageBytes != 0 || import.offset % kHugePageBytes != 0) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    "the shareable handle is not from aclrtMemExportToShareableHandleV2");
  }
  const auto physical = std::make_shared<Physical>();
  physical->bytes = import.bytes;
  physical->offset = import.offset;
  physical->location =
      import.location.type == ACL_MEM_LOCATION_TYPE_DEVICE ? location : import.location;
  physical->import = std::move(import);
  return HandleTable<Physical>::Add(physical);
}

absl::StatusOr<aclrtDrvMemHandle> RetainPhysical(const void* address) {
  AddressSpace& space = ProcessWide<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  if (!space.AnyMappingIn(AddressNumber(address), AddressNumber(address) + 1)) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID, "aclrtMapMem has mapped nothing at that address");
  }
  return HandleTable<Physical>::Add(
      std::prev(space.mappings.upper_bound(AddressNumber(address)))->second);
}

absl::Status FreePhysical(aclrtDrvMemHandle handle) {
  return HandleTable<Physical>::Remove(handle) ? absl::OkStatus() : UnknownHandle();
}

absl::Status MapPhysical(void* address, size_t bytes, aclrtDrvMemHandle handle) {
  const std::shared_ptr<Physical> physical = HandleTable<Physical>::Find(handle);
  if (!physical) return UnknownHandle();
  if (RoundUp(bytes, kHugePageBytes) != physical->bytes) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID, "size ", bytes, " is not the physical memory's ",
                    physical->bytes);
  }
  HCCLX_ASSIGN_OR_RETURN(const int fd,
                         physical->import ? physical->import->arena.get() : ArenaFd());
  const uintptr_t begin = AddressNumber(address);
  AddressSpace& space = ProcessWide<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  if (begin % kHugePageBytes != 0 || !space.Reserved(begin, physical->bytes)) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    "a mapping must start at a multiple of 2 MiB and lie within a reserved range");
  }
  if (space.AnyMappingIn(begin, begin + physical->bytes)) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID, "some of those addresses are already mapped");
  }
  HCCLX_RETURN_IF_ERROR(MapFile(address, physical->bytes, fd, physical->offset));
  if (void* given = ProtectedAddress(address);
      given != address && physical->location.type != ACL_MEM_LOCATION_TYPE_DEVICE) {
    HCCLX_RETURN_IF_ERROR(MapFile(given, physical->bytes, fd, physical->offset));
  }
  space.mappings.emplace(begin, physical);
  space.any_mapped = true;
  AddAllocation({static_cast<std::byte*>(address), [](std::byte* /*start*/) {}}, physical->bytes,
                AllocationKind::kMapping, physical->location);
  return absl::OkStatus();
}

absl::Status UnmapPhysical(void* address) {
  AddressSpace& space = ProcessWide<AddressSpace>();
  const std::lock_guard lock(space.mutex);
  HCCLX_RETURN_IF_ERROR(RemoveAllocation(address, AllocationKind::kMapping));
  const auto mapping = space.mappings.find(AddressNumber(address));
  const auto unmap = [&](void* start) {
    return mmap(start, mapping->second->bytes, PROT_NONE, kReservation | MAP_FIXED, -1, 0) !=
           MAP_FAILED;
  };
  if (!unmap(address) || (ChecksEnabled() && !unmap(ProtectedAddress(address)))) {
    return SystemError("unmapping device memory");
  }
  space.mappings.erase(mapping);
  space.any_mapped = !space.mappings.empty();
  return absl::OkStatus();
}

std::optional<uint64_t> MappedOffsetOf(const void* data, size_t bytes) {
  AddressSpace& space = ProcessWide<AddressSpace>();
  if (!space.any_mapped.load(std::memory_order_relaxed)) return std::nullopt;
  const std::lock_guard lock(space.mutex);
  auto mapping = space.mappings.upper_bound(AddressNumber(data));
  if (mapping == space.mappings.begin()) return std::nullopt;
  --mapping;
  const Physical& physical = *mapping->second;
  const uint64_t skipped = AddressNumber(data) - mapping->first;
  if (!physical.import && skipped < physical.bytes && bytes <= physical.bytes - skipped)
    return physical.offset + skipped;
  return std::nullopt;
}

}  // namespace hcclx::device
