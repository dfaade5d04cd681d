#include "device/memory/allocations.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "device/check/mode.h"
#include "device/check/race_checker.h"
#include "device/memory/free_space.h"
#include "device/memory/gpu_memory.h"

namespace hcclx::device {
namespace {

using internal::KnownRange;
using internal::KnownRanges;

struct Allocation {
  size_t bytes;
  AllocationKind kind;
  BufferRef owner;  // Null once freed. The entry then stays for the error message, until reuse.
  aclrtMemLocation location;
};

struct Table {
  using Entries = std::map<uintptr_t, Allocation>;

  Entries::iterator Around(uintptr_t address) {
    const auto after = entries.upper_bound(address);
    if (after == entries.begin()) return entries.end();
    const auto entry = std::prev(after);
    return address - entry->first < entry->second.bytes ? entry : entries.end();
  }

  bool IsDeviceAddress(uintptr_t address) const {
    return std::ranges::any_of(device_addresses, [&](std::span<std::byte> range) {
      return address - AddressNumber(range.data()) < range.size();
    });
  }

  void EraseOverlapping(uintptr_t begin, size_t bytes) {
    const auto first = Around(begin);
    entries.erase(first == entries.end() ? entries.lower_bound(begin) : first,
                  entries.lower_bound(begin + bytes));
  }

  // `address` is in no allocation and no device range.
  KnownRange GapAround(uintptr_t address) const {
    uintptr_t begin = 1;
    uintptr_t end = UINTPTR_MAX;
    const auto exclude = [&](uintptr_t start, size_t bytes) {
      if (start > address) end = std::min(end, start);
      if (start <= address) begin = std::max(begin, start + bytes);
    };
    for (const auto range : device_addresses) exclude(AddressNumber(range.data()), range.size());
    const auto after = entries.upper_bound(address);
    if (after != entries.end()) exclude(after->first, after->second.bytes);
    if (after != entries.begin()) exclude(std::prev(after)->first, std::prev(after)->second.bytes);
    return {begin, end};
  }

  // The live allocation at `address`, and the mappings that continue it for as long as needed.
  // Returns the bytes that they have from `address` on.
  uint64_t Collect(uintptr_t address, uint64_t bytes, std::vector<BufferRef>& owners) {
    uint64_t found = 0;
    for (auto entry = Around(address); entry != entries.end() && entry->second.owner;
         entry = Around(address + found)) {
      const bool is_block = entry->second.kind != AllocationKind::kMapping;
      if (is_block && found > 0) break;
      owners.push_back(entry->second.owner);
      found = entry->first + entry->second.bytes - address;
      if (is_block || found >= bytes) break;
    }
    return found;
  }

  std::mutex mutex;
  Entries entries;
  std::vector<std::span<std::byte>> device_addresses;
};

// Locks the table for a change, which voids what threads remember of it.
struct Change {
  Change() { ++KnownRanges::current_version; }

  Table& table = ProcessWide<Table>();
  std::unique_lock<std::mutex> lock{table.mutex};
};

// Needs the table's lock.
void Remember(KnownRange range) {
  KnownRanges& known = PerThread<KnownRanges>();
  if (known.version != KnownRanges::current_version) known = {KnownRanges::current_version};
  std::shift_right(known.ranges.begin(), known.ranges.end(), 1);
  known.ranges[0] = std::move(range);
}

// A GPU's driver may give the addresses of a freed block to the program. The driver is asked with
// `lock` released.
void ForgetIfReused(Table& table, std::unique_lock<std::mutex>& lock, const void* data) {
  const auto freed = [&] {
    const auto entry = table.Around(AddressNumber(data));
    return entry != table.entries.end() && !entry->second.owner;
  };
  if (!freed() || table.IsDeviceAddress(AddressNumber(data))) return;
  lock.unlock();
  const bool reused = WasAllocatedElsewhere(data);
  lock.lock();
  if (reused && freed()) table.entries.erase(table.Around(AddressNumber(data)));
}

// Device memory is not inherited. Reserving its addresses keeps the child's own allocations away
// from them, so that a stale pointer faults there.
Table* forking = nullptr;

void BeforeFork() {
  Table& table = ProcessWide<Table>();
  table.mutex.lock();
  forking = &table;
}

void InChild() {
  for (const std::span<std::byte> range : forking->device_addresses) {
    // NOLINTNEXTLINE(bugprone-unused-return-value): unmapped addresses fault as well.
    mmap(range.data(), range.size(), PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  }
  ProcessWide<Table>().device_addresses = forking->device_addresses;
  forking->mutex.unlock();
}

void InParent() { forking->mutex.unlock(); }

[[maybe_unused]] const int kForkHook = pthread_atfork(BeforeFork, InParent, InChild);

}  // namespace

void AddDeviceAddresses(void* start, size_t bytes) {
  Change().table.device_addresses.emplace_back(static_cast<std::byte*>(start), bytes);
}

void RemoveDeviceAddresses(void* start) {
  const Change change;
  auto& ranges = change.table.device_addresses;
  const auto range = std::ranges::find(ranges, start, &std::span<std::byte>::data);
  change.table.EraseOverlapping(AddressNumber(start), range->size());
  ranges.erase(range);
}

void AddAllocation(std::shared_ptr<std::byte> memory, size_t bytes, AllocationKind kind,
                   aclrtMemLocation location) {
  const uintptr_t start = AddressNumber(memory.get());
  const Change change;
  change.table.EraseOverlapping(start, bytes);
  change.table.entries.emplace(start, Allocation{bytes, kind, std::move(memory), location});
}

absl::Status RemoveAllocation(void* start, AllocationKind kind) {
  BufferRef owner;  // Released after the lock.
  const Change change;
  const auto entry = change.table.entries.find(AddressNumber(start));
  const bool is_block = kind != AllocationKind::kMapping;
  if (entry == change.table.entries.end() || !entry->second.owner || entry->second.kind != kind) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    is_block ? "the pointer is not the start of an allocation of this process, or "
                               "has already been freed"
                             : "the address is not the start of a mapping");
  }
  if (!is_block && entry->second.owner.use_count() > 1) {
    return AclError(ACL_ERROR_RT_PARAM_INVALID,
                    "a queued call still uses the mapping; synchronize its stream first");
  }
  owner = std::move(entry->second.owner);
  if (ChecksEnabled()) ForgetAllocation(start);
  if (kind != AllocationKind::kBlock && !change.table.IsDeviceAddress(entry->first)) {
    change.table.entries.erase(entry);
  }
  return absl::OkStatus();
}

std::span<const std::byte> AllocationAround(const void* address) {
  const auto from = [&](uintptr_t begin, size_t bytes) {
    return std::span(static_cast<const std::byte*>(address) - (AddressNumber(address) - begin),
                     bytes);
  };
  if (const KnownRange* range = PerThread<KnownRanges>().Find(address, 1)) {
    return from(range->begin, range->allocated ? range->end - range->begin : 0);
  }
  Table& table = ProcessWide<Table>();
  const std::lock_guard lock(table.mutex);
  const auto entry = table.Around(AddressNumber(address));
  if (entry == table.entries.end() || !entry->second.owner) return {};
  return from(entry->first, entry->second.bytes);
}

std::optional<AllocationInfo> DescribeAllocation(const void* address) {
  Table& table = ProcessWide<Table>();
  const std::lock_guard lock(table.mutex);
  const auto entry = table.Around(AddressNumber(address));
  if (entry == table.entries.end() || !entry->second.owner) return std::nullopt;
  const auto* start =
      static_cast<const std::byte*>(address) - (AddressNumber(address) - entry->first);
  return AllocationInfo{entry->second.kind, entry->second.location, {start, entry->second.bytes}};
}

BufferRef RetainBuffer(const void* data, uint64_t bytes) {
  if (bytes == 0) return nullptr;
  if (const KnownRange* range = PerThread<KnownRanges>().Find(data, bytes))
    return range->owner.lock();
  auto owners = std::make_shared<std::vector<BufferRef>>();
  Table& table = ProcessWide<Table>();
  const std::lock_guard lock(table.mutex);
  table.Collect(AddressNumber(data), bytes, *owners);
  return owners;
}

absl::Status internal::LookUpBuffer(const char* name, const void* data, uint64_t bytes) {
  if (bytes == 0) return absl::OkStatus();
  std::vector<BufferRef> owners;
  Table& table = ProcessWide<Table>();
  std::unique_lock lock(table.mutex);
  ForgetIfReused(table, lock, data);
  const uintptr_t address = AddressNumber(data);
  const auto entry = table.Around(address);
  if (entry == table.entries.end()) {
    if (table.IsDeviceAddress(address)) {
      return Error(HCCL_E_PARA, name, " needs ", bytes,
                   " bytes, but has 0: it points to device memory that this process has not "
                   "allocated or mapped");
    }
    Remember(table.GapAround(address));
    return absl::OkStatus();
  }
  const Allocation& allocation = entry->second;
  if (!allocation.owner) {
    return Error(HCCL_E_PARA, name, " needs ", bytes, " bytes, but lies in an allocation of ",
                 allocation.bytes, " bytes that has been freed");
  }
  Remember({entry->first, entry->first + allocation.bytes, allocation.owner, true});
  const uint64_t offset = address - entry->first;
  if (bytes <= allocation.bytes - offset) return absl::OkStatus();
  const uint64_t room = table.Collect(address, bytes, owners);
  if (bytes <= room) return absl::OkStatus();
  return Error(HCCL_E_PARA, name, " needs ", bytes, " bytes",
               offset == 0 ? "" : absl::StrCat(" from offset ", offset),
               ", but its allocation has ", offset + room, "; check the count, or allocate more");
}

}  // namespace hcclx::device
