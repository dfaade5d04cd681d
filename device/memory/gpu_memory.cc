#include "device/memory/gpu_memory.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "base/backoff.h"
#include "base/fd.h"
#include "base/lifetime.h"
#include "base/log.h"
#include "device/memory/arena.h"
#include "device/memory/free_space.h"
#include "device/memory/gpu_imports.h"

namespace hcclx::device {
namespace {

// The driver packs smaller allocations together, and a handle would name all of them.
constexpr size_t kBlockUnit = 2 << 20;
constexpr size_t kAlignment = 256;
// Ranks free at about the same time, and each then closes what the others have freed.
constexpr Duration kAwaitPeers = std::chrono::seconds(1);

// One allocation of the driver's, which holds one large allocation of ours or many small ones.
struct Block {
  Gpu* gpu;
  MemorySpace space;
  std::byte* base;
  size_t bytes;
  FreeSpace free;
  std::map<const void*, Extent> live;
  std::shared_ptr<ExportRecord> record;

  uint64_t record_offset() const {
    return ArenaOffsetOf(record.get(), sizeof(*record)).value_or(0);
  }

  bool Has(const void* data, size_t length) const {
    const auto offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(base);
    return offset < bytes && length <= bytes - offset;
  }

  void* Take(size_t wanted) {
    const std::optional<Extent> extent = free.Take(wanted, kAlignment);
    if (!extent) return nullptr;
    live.emplace(base + extent->begin, *extent);
    return base + extent->begin;
  }

  bool OpenElsewhere() const {
    if (record == nullptr) return false;
    struct flock probe = {.l_type = F_WRLCK,
                          .l_whence = SEEK_SET,
                          .l_start = static_cast<off_t>(record_offset()),
                          .l_len = 1};
    return fcntl(ArenaFd().value_or(-1), F_OFD_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
  }
};

// The driver is called outside the lock, because freeing waits for everything on the GPU.
class Blocks {
 public:
  static Blocks& Get() { return ProcessWide<Blocks>(); }

  void* TakeFromExisting(Gpu& gpu, size_t bytes, MemorySpace space) {
    if (bytes >= kBlockUnit) return nullptr;
    const std::lock_guard lock(mutex_);
    for (auto& [base, block] : in_use_) {
      // A small allocation must not keep a large block alive.
      if (block.gpu != &gpu || block.space != space || block.bytes > kBlockUnit) continue;
      if (void* data = block.Take(bytes)) return data;
    }
    return nullptr;
  }

  absl::StatusOr<void*> TakeFromNew(Gpu& gpu, size_t bytes, MemorySpace space) {
    Block block = {.gpu = &gpu, .space = space, .bytes = RoundUp(bytes, kBlockUnit)};
    HCCLX_ASSIGN_OR_RETURN(block.base,
                           gpu.AllocateBlock(block.bytes, space == MemorySpace::kPinned));
    block.free.Give({0, block.bytes});
    void* data = block.Take(bytes);
    const std::lock_guard lock(mutex_);
    any_gpu_ = &gpu;
    in_use_.emplace(static_cast<std::byte*>(data), std::move(block));
    return data;
  }

  void Free(void* data) {
    const std::lock_guard lock(mutex_);
    Block* block = Holding(data, 1);
    if (block == nullptr) return;  // It is the parent's, in a forked child.
    if (!reuses_) return;
    block->free.Give(block->live.extract(data).mapped());
    if (!block->live.empty()) return;
    // A peer locks and then reads the id. We clear the id and then look for locks.
    if (block->record != nullptr) std::atomic_ref(block->record->id).store(0);
    freed_.push_back(std::move(in_use_.extract(block->base).mapped()));
  }

  // False if peers still have some open.
  bool ReturnFreed() {
    std::unique_lock lock(mutex_);
    const auto closed = std::ranges::partition(freed_, &Block::OpenElsewhere);
    const std::vector<Block> returning(closed.begin(), closed.end());
    freed_.erase(closed.begin(), closed.end());
    const bool all = freed_.empty();
    lock.unlock();
    for (const Block& block : returning) {
      block.gpu->FreeBlock(block.base, block.space == MemorySpace::kPinned);
    }
    return all;
  }

  absl::StatusOr<GpuIpcAddress> Share(const Gpu& gpu, const void* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    Block* block = Holding(data, bytes);
    if (block == nullptr || block->gpu != &gpu || block->space != MemorySpace::kDevice)
      return GpuIpcAddress();
    if (block->record == nullptr) {
      HCCLX_ASSIGN_OR_RETURN(const IpcHandle handle, block->gpu->Export(block->base));
      HCCLX_ASSIGN_OR_RETURN(const auto memory, ArenaAllocate(sizeof(ExportRecord)));
      block->record = {memory, new (memory.get()) ExportRecord{++last_id_, block->bytes, handle}};
    }
    return GpuIpcAddress{block->record_offset(), block->record->id,
                         static_cast<uint64_t>(static_cast<const std::byte*>(data) - block->base)};
  }

  bool Has(const void* address) {
    const std::lock_guard lock(mutex_);
    return Holding(address, 1) != nullptr ||
           std::ranges::any_of(freed_, [&](const Block& block) { return block.Has(address, 1); });
  }

  Gpu* any_gpu() const { return any_gpu_; }
  void StopReuse() { reuses_ = false; }

 private:
  Block* Holding(const void* data, size_t bytes) {
    const auto after = in_use_.upper_bound(static_cast<const std::byte*>(data));
    if (after == in_use_.begin()) return nullptr;
    Block& block = std::prev(after)->second;
    return block.Has(data, bytes) ? &block : nullptr;
  }

  std::mutex mutex_;
  std::map<const std::byte*, Block> in_use_;  // By base.
  std::vector<Block> freed_;
  uint64_t last_id_ = 0;
  std::atomic<Gpu*> any_gpu_{nullptr};
  std::atomic<bool> reuses_{true};
};

// A GPU's freed addresses may stay mapped with no access, so the kernel is asked to read a byte.
bool HostCanRead(const void* address) {
  int ends[2] = {-1, -1};
  const Fd reader = Fd::Open([&] { return pipe2(ends, O_CLOEXEC) == 0 ? ends[0] : -1; });
  if (!reader) return true;  // Refusing a correct call would be worse.
  const Fd writer(ends[1]);
  return write(writer.get(), address, 1) == 1;
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> Gpu::Allocate(size_t bytes, MemorySpace space) {
  if (space == MemorySpace::kScratch) {
    // A framework may have cached all of the GPU's memory, and kernels reach pinned memory too.
    auto on_gpu = Allocate(bytes, MemorySpace::kDevice);
    if (on_gpu.ok()) return on_gpu;
    Log(LogLevel::kDebug, on_gpu.status().message(), "; using pinned memory instead");
    space = MemorySpace::kPinned;
  }
  // No GPU is this large, and rounding up must not wrap.
  bytes = RoundUp(std::min<size_t>(bytes, size_t{1} << 60), kAlignment);
  absl::StatusOr<void*> data = Blocks::Get().TakeFromExisting(*this, bytes, space);
  if (*data == nullptr) data = Blocks::Get().TakeFromNew(*this, bytes, space);
  if (!data.ok()) {
    ReleaseFreed(kAwaitPeers);
    HCCLX_ASSIGN_OR_RETURN(data, Blocks::Get().TakeFromNew(*this, bytes, space));
  }
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(*data),
                                    [](std::byte* freed) { Blocks::Get().Free(freed); });
}

void Gpu::ReleaseFreed(Duration timeout) {
  const Deadline deadline = After(timeout);
  for (Backoff backoff;; backoff.Pause()) {
    const bool last = Blocks::Get().ReturnFreed() || Clock::now() >= deadline;
    GpuImports::CloseAllFreed();
    if (last) return;
  }
}

absl::StatusOr<GpuIpcAddress> ShareGpuMemory(const Gpu& gpu, const void* data, size_t bytes) {
  return Blocks::Get().Share(gpu, data, bytes);
}

bool WasAllocatedElsewhere(const void* address) {
  Gpu* const gpu = Blocks::Get().any_gpu();
  if (gpu == nullptr || Blocks::Get().Has(address) || GpuImports::AnyHas(address)) return false;
  return gpu->IsDriverMemory(address) || HostCanRead(address);
}

void StopReusingGpuMemory() { Blocks::Get().StopReuse(); }

}  // namespace hcclx::device
