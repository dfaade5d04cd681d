#include "device/memory/arena.h"

#include <fcntl.h>
#include <linux/mman.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>
#include <vector>

#include "base/fd.h"
#include "base/lifetime.h"
#include "base/log.h"
#include "device/device.h"
#include "device/memory/allocations.h"
#include "device/memory/free_space.h"
#include "device/memory/protected_memory.h"
#include "device/memory/virtual_memory.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25  // Linux 6.1. An older kernel refuses it.
#endif

namespace hcclx::device {
namespace {

constexpr uint64_t kMiB = uint64_t{1} << 20;
// Two cache lines, because processors fetch them in pairs.
constexpr uint64_t kGranule = 128;
// Packed buffers would lie a few lines apart modulo 4 KiB, where a load from one falsely waits for
// a store to the other. So all but small ones start at a multiple of 4 KiB.
// They end at one too, so that peers can write up to their last byte.
constexpr uint64_t kAliasBytes = 4096;
constexpr uint64_t kSmallestWithOwnPages = kAliasBytes / 2;
// In huge pages, equal offsets mean equal cache sets, so large buffers start at different ones.
constexpr uint64_t kColourStride = kAliasBytes + 1024;
constexpr uint64_t kCacheOffsets = 12;
constexpr uint64_t kCacheBytes = 64 * kMiB;
constexpr size_t kCacheBlocks = 64;
// Free memory is looked up whenever this much more has been asked for. It is below the margin that
// ReadHostMemory leaves.
constexpr uint64_t kCheckEvery = 32 * kMiB;

uint64_t PageBytes() {
  static const auto kBytes = static_cast<uint64_t>(sysconf(_SC_PAGESIZE));
  return kBytes;
}

Extent PagesUnder(uint64_t offset, uint64_t bytes) {
  const uint64_t mask = PageBytes() - 1;
  return {offset & ~mask, (offset + bytes + mask) & ~mask};
}

absl::Status OutOfMemory(uint64_t bytes, absl::string_view why) {
  return AclError(ACL_ERROR_RT_MEMORY_ALLOCATION, "out of memory allocating ", bytes,
                  " bytes: ", why);
}

uint64_t Capacity() {
  // Twice the memory, for fragmentation.
  uint64_t capacity = 2 * static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * PageBytes();
  rlimit limit{};
  // Peers' arenas need address space too, and a file past its limit raises SIGXFSZ.
  if (getrlimit(RLIMIT_AS, &limit) == 0)
    capacity = std::min<uint64_t>(capacity, limit.rlim_cur / 4);
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0) capacity = std::min<uint64_t>(capacity, limit.rlim_cur);
  return RoundDown(capacity, kHugePageBytes);
}

class Arena {
 public:
  absl::StatusOr<int> File() {
    const std::lock_guard lock(mutex_);
    HCCLX_RETURN_IF_ERROR(Open());
    return file_.get();
  }

  std::optional<uint64_t> OffsetOf(const void* data, size_t bytes) const {
    const std::byte* base = base_.load(std::memory_order_acquire);
    if (base == nullptr) return std::nullopt;
    const uint64_t offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(base);
    if (offset >= capacity_ || bytes > capacity_ - offset) return std::nullopt;
    if (any_detached_.load(std::memory_order_acquire)) [[unlikely]] {
      const std::lock_guard lock(mutex_);
      if (AnyDetached(PagesUnder(offset, bytes))) return std::nullopt;
    }
    return offset;
  }

  absl::Status Protect() {
    const std::lock_guard lock(mutex_);
    if (is_protected_) return absl::OkStatus();
    HCCLX_ASSIGN_OR_RETURN(std::byte* const reserved, ReserveAddresses(capacity_));
    AddDeviceAddresses(reserved, capacity_);  // So that a forked child's calls refuse them.
    AddProtectedRange(reserved, {base_.load(), capacity_});
    is_protected_ = true;
    return absl::OkStatus();
  }

  absl::Status Detach(std::span<std::byte> part) {
    if (part.empty()) return absl::OkStatus();
    const std::lock_guard lock(mutex_);
    const Extent pages = PagesUnder(part.data() - base_.load(), part.size());
    for (uint64_t page = pages.begin; page < pages.end; page += PageBytes()) detached_.insert(page);
    any_detached_ = true;
    std::byte* start = base_.load() + pages.begin;
    if (mmap(start, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
             -1, 0) == MAP_FAILED ||
        pread(file_.get(), start, pages.size(), static_cast<off_t>(pages.begin)) < 0) {
      return SystemError("cannot take memory back from a stopped peer");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Allocate(uint64_t wanted, bool aligned) {
    std::unique_lock lock(mutex_);
    HCCLX_RETURN_IF_ERROR(Open());
    if (wanted > capacity_)
      return OutOfMemory(wanted, absl::StrCat("this process can have at most ", capacity_));
    const uint64_t bytes = RoundUp(std::max<uint64_t>(wanted, 1), kGranule);
    const auto cached = std::find_if(cache_.rbegin(), cache_.rend(), [&](const Block& block) {
      return block.bytes == bytes && block.aligned == aligned;
    });
    if (cached != cache_.rend()) {
      const Block block = *cached;
      cache_.erase(std::next(cached).base());
      cache_bytes_ -= bytes;
      lock.unlock();
      return Issue(block);
    }
    absl::StatusOr<Block> block = NewBlock(bytes, aligned, lock);
    if (!block.ok() && !cache_.empty()) {
      while (!cache_.empty()) EvictOldest();
      block = NewBlock(bytes, aligned, lock);
    }
    if (!block.ok()) return block.status();
    lock.unlock();
    return Issue(*block);
  }

 private:
  struct Block {
    Extent extent;
    uint64_t cache_offset;  // The caller's part starts this far in.
    uint64_t bytes;
    bool aligned;
  };

  absl::Status Open() {
    if (file_) return absl::OkStatus();
    const uint64_t capacity = Capacity();
    if (capacity == 0) return OutOfMemory(kHugePageBytes, "raise ulimit -f and ulimit -v");
    Fd file = Fd::Open([] { return memfd_create("hcclx-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
    if (!file) return SystemError("creating device memory");
    const int fd = file.get();
    if (ftruncate(fd, static_cast<off_t>(capacity)) != 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
      return SystemError("sizing device memory");
    }
    HCCLX_ASSIGN_OR_RETURN(std::byte* const base, ReserveAddresses(capacity));
    if (absl::Status mapped = MapFile(base, capacity, fd, 0); !mapped.ok()) {
      munmap(base, capacity);
      return mapped;
    }
    AddDeviceAddresses(base, capacity);
    file_ = std::move(file);
    capacity_ = capacity;
    next_colour_ =
        static_cast<uint64_t>(getpid());  // Peers read each other's buffers side by side.
    free_.Give({0, capacity});
    base_.store(base, std::memory_order_release);
    return absl::OkStatus();
  }

  std::shared_ptr<std::byte> Issue(const Block& block) {
    // A forked child leaves its parent's arena alone.
    return {base_.load() + block.extent.begin + block.cache_offset,
            [this, block](std::byte* /*data*/) {
              if (this == &ProcessWide<Arena>()) Free(block);
            }};
  }

  void Free(const Block& block) {
    const std::lock_guard lock(mutex_);
    if (block.bytes > kCacheBytes || AnyDetached(block.extent)) return Release(block.extent);
    cache_.push_back(block);
    cache_bytes_ += block.bytes;
    while (cache_bytes_ > kCacheBytes || cache_.size() > kCacheBlocks) EvictOldest();
  }

  bool AnyDetached(Extent extent) const {
    return detached_.lower_bound(extent.begin) != detached_.lower_bound(extent.end);
  }

  absl::StatusOr<Block> NewBlock(uint64_t bytes, bool aligned, std::unique_lock<std::mutex>& lock) {
    const bool huge = aligned || bytes >= kHugePageBytes;
    const uint64_t cache_offset =
        huge && !aligned ? next_colour_++ % kCacheOffsets * kColourStride : 0;
    const uint64_t unit = bytes >= kSmallestWithOwnPages ? kAliasBytes : kGranule;
    const std::optional<Extent> extent =
        free_.Take(RoundUp(cache_offset + bytes, unit), huge ? kHugePageBytes : unit);
    if (!extent)
      return OutOfMemory(bytes, absl::StrCat("no room among this process's ", capacity_));
    lock.unlock();
    absl::Status committed = Commit(*extent);
    lock.lock();
    if (committed.ok()) return Block{*extent, cache_offset, bytes, aligned};
    Release(*extent);
    return committed;
  }

  // Goes piece by piece, because other ranks may be taking the same free memory.
  absl::Status Commit(Extent extent) {
    for (uint64_t at = extent.begin; at < extent.end; at += kHugePageBytes) {
      const uint64_t left = extent.end - at;
      const uint64_t piece = std::min<uint64_t>(left, kHugePageBytes);
      if ((unchecked_ += piece) >= kCheckEvery || (at == extent.begin && left >= kCheckEvery)) {
        unchecked_ = 0;
        if (const uint64_t available = ReadHostMemory().available; left > available) {
          return OutOfMemory(
              extent.size(),
              absl::StrCat("the host has ", available + (at - extent.begin), " available"));
        }
      }
      // With 64 KiB pages, or under an emulator, that can report success and back nothing.
      if (piece == kHugePageBytes) TryHugePage(at);
      if (const int error = Fallocate(0, {at, at + piece})) {
        return OutOfMemory(extent.size(), std::generic_category().message(error));
      }
    }
    return absl::OkStatus();
  }

  // A collapse needs one page to be present, and fills in the rest.
  void TryHugePage(uint64_t offset) {
    if (Fallocate(0, {offset, offset + 1}) != 0) return;
    std::byte* page = base_.load() + offset;
    *page = std::byte{0};
    if (madvise(page, kHugePageBytes, MADV_COLLAPSE) == 0) return;
    if (!logged_small_pages_.exchange(true))
      Log(LogLevel::kDebug, "the kernel refused a huge page, so device memory uses small ones");
  }

  // Returns errno, or zero.
  int Fallocate(int mode, Extent extent) const {
    while (fallocate(file_.get(), mode, static_cast<off_t>(extent.begin),
                     static_cast<off_t>(extent.size())) != 0) {
      if (errno != EINTR) return errno;
    }
    return 0;
  }

  void EvictOldest() {
    cache_bytes_ -= cache_.front().bytes;
    Release(cache_.front().extent);
    cache_.erase(cache_.begin());
  }

  // A peer may yet write to the file under a detached page, so that is left out.
  void Release(Extent extent) {
    for (auto page = detached_.lower_bound(extent.begin);
         page != detached_.end() && *page < extent.end; ++page) {
      ReleaseShared({extent.begin, *page});
      madvise(base_.load() + *page, PageBytes(), MADV_DONTNEED);
      extent.begin = *page + PageBytes();
    }
    ReleaseShared(extent);
  }

  // Gives the kernel those of the extent's pages that no other block shares.
  void ReleaseShared(Extent extent) {
    if (extent.size() == 0) return;
    const Extent free = free_.Give(extent);
    const uint64_t page = PageBytes();
    const Extent hole{std::max(RoundDown(extent.begin, page), RoundUp(free.begin, page)),
                      std::min(RoundUp(extent.end, page), RoundDown(free.end, page))};
    if (hole.begin < hole.end) Fallocate(FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, hole);
  }

  // Fixed once `base_` is set.
  std::atomic<std::byte*> base_{nullptr};
  uint64_t capacity_ = 0;
  Fd file_;

  std::atomic<uint64_t> unchecked_{0};
  std::atomic<bool> any_detached_{false};
  std::atomic<bool> logged_small_pages_{false};
  mutable std::mutex mutex_;
  std::set<uint64_t> detached_;  // The offsets of pages.
  bool is_protected_ = false;
  FreeSpace free_;
  std::vector<Block> cache_;  // Freed but still backed, oldest first.
  uint64_t cache_bytes_ = 0;
  uint64_t next_colour_ = 0;
};

}  // namespace

absl::StatusOr<int> ArenaFd() { return ProcessWide<Arena>().File(); }

std::optional<uint64_t> ArenaOffsetOf(const void* data, size_t bytes) {
  if (const auto offset = ProcessWide<Arena>().OffsetOf(data, bytes)) return offset;
  return MappedOffsetOf(data, bytes);
}

std::optional<uint64_t> ArenaWritableOffsetOf(std::span<const std::byte> part,
                                              std::span<const std::byte> output) {
  const std::optional<uint64_t> offset = ProcessWide<Arena>().OffsetOf(part.data(), part.size());
  if (!offset) return std::nullopt;
  const Extent pages = PagesUnder(*offset, part.size());
  const uint64_t begin = *offset - (part.data() - output.data());
  const bool starts_inside = pages.begin >= begin;
  const bool ends_inside = pages.end <= begin + output.size();
  if (starts_inside && ends_inside) return offset;
  const std::span<const std::byte> block = AllocationAround(output.data());
  const bool own_pages =
      block.size() >= kSmallestWithOwnPages && PageBytes() == kAliasBytes &&
      (starts_inside || output.data() == block.data()) &&
      (ends_inside || output.data() + output.size() == block.data() + block.size());
  return own_pages ? offset : std::nullopt;
}

void ArenaUseHugePages(std::span<const std::byte> block) {
  const std::optional<uint64_t> offset = ProcessWide<Arena>().OffsetOf(block.data(), block.size());
  if (!offset || block.size() >= kHugePageBytes) return;
  std::byte* const base = const_cast<std::byte*>(block.data()) - *offset;
  for (uint64_t at = RoundDown(*offset, kHugePageBytes); at < *offset + block.size();
       at += kHugePageBytes) {
    madvise(base + at, kHugePageBytes, MADV_COLLAPSE);
  }
}

absl::Status ArenaDetach(std::span<std::byte> part) { return ProcessWide<Arena>().Detach(part); }

absl::StatusOr<void*> ArenaProtectedAddress(const void* data) {
  HCCLX_RETURN_IF_ERROR(ProcessWide<Arena>().Protect());
  return ProtectedAddress(data);
}

absl::StatusOr<std::shared_ptr<std::byte>> ArenaAllocate(size_t bytes, bool huge_aligned) {
  return ProcessWide<Arena>().Allocate(bytes, huge_aligned);
}

}  // namespace hcclx::device
