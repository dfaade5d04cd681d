#include "transport/device/gpu_memory.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <vector>

#include "base/backoff.h"
#include "base/lifetime.h"
#include "transport/device/arena.h"
#include "transport/device/free_space.h"
#include "transport/device/gpu_imports.h"

namespace hcclx {
namespace {

// The driver packs smaller allocations together, and a handle would name all of them.
constexpr size_t kBlockUnit = 2 << 20;
constexpr size_t kAlignment = 256;
// Ranks free at about the same time, and each then closes what the others have freed.
constexpr Duration kAwaitPeers = std::chrono::seconds(1);

// One allocation of the driver's, which holds one large allocation of ours or many small ones.
struct Block {
  Gpu* gpu;
  GpuSpace space;
  std::byte* base;
  size_t bytes;
  FreeSpace free;
  std::map<const void*, Extent> live;
  ExportRecord* record = nullptr;

  uint64_t record_offset() const { return ArenaOffsetOf(record, sizeof(*record)).value_or(0); }

  void* Take(size_t wanted) {
    const std::optional<Extent> extent = free.Take(wanted, kAlignment);
    if (!extent) return nullptr;
    live.emplace(base + extent->begin, *extent);
    return base + extent->begin;
  }

  bool OpenElsewhere() const {
    if (record == nullptr) return false;
    flock probe = {.l_type = F_WRLCK,
                   .l_whence = SEEK_SET,
                   .l_start = static_cast<off_t>(record_offset()),
                   .l_len = 1};
    return fcntl(ArenaFd().value_or(-1), F_OFD_GETLK, &probe) != 0 || probe.l_type != F_UNLCK;
  }
};

// The driver is called outside the lock, because freeing waits for everything on the card.
class Blocks {
 public:
  static Blocks& Get() { return ProcessWide<Blocks>(); }

  void* TakeFromExisting(Gpu& gpu, size_t bytes, GpuSpace space) {
    if (bytes >= kBlockUnit) return nullptr;
    const std::lock_guard lock(mutex_);
    for (auto& [base, block] : in_use_) {
      // A small allocation must not keep a large block alive.
      if (block.gpu != &gpu || block.space != space || block.bytes > kBlockUnit) continue;
      if (void* data = block.Take(bytes)) return data;
    }
    return nullptr;
  }

  absl::StatusOr<void*> TakeFromNew(Gpu& gpu, size_t bytes, GpuSpace space) {
    Block block = {.gpu = &gpu, .space = space, .bytes = RoundUp(bytes, kBlockUnit)};
    HCCLX_ASSIGN_OR_RETURN(block.base, gpu.Allocate(block.bytes, space == GpuSpace::kPinned));
    block.free.Give({0, block.bytes});
    void* data = block.Take(bytes);
    const std::lock_guard lock(mutex_);
    in_use_.emplace(static_cast<std::byte*>(data), std::move(block));
    return data;
  }

  bool Free(void* data) {
    const std::lock_guard lock(mutex_);
    Block* block = Holding(data, 1);
    if (block == nullptr || !block->live.contains(data)) return false;
    block->free.Give(block->live.extract(data).mapped());
    if (!block->live.empty()) return true;
    // A peer locks and then reads the id. We clear the id and then look for locks.
    if (block->record != nullptr) std::atomic_ref(block->record->id).store(0);
    freed_.push_back(std::move(in_use_.extract(block->base).mapped()));
    return true;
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
      block.gpu->Free(block.base, block.space == GpuSpace::kPinned);
      if (block.record != nullptr) ArenaFree(block.record).IgnoreError();
    }
    return all;
  }

  absl::StatusOr<SharedPlace> Share(const void* data, size_t bytes) {
    const std::lock_guard lock(mutex_);
    Block* block = Holding(data, bytes);
    if (block == nullptr || block->space != GpuSpace::kCard) return SharedPlace();
    if (block->record == nullptr) {
      HCCLX_ASSIGN_OR_RETURN(const IpcHandle handle, block->gpu->Export(block->base));
      HCCLX_ASSIGN_OR_RETURN(void* memory, ArenaAllocate(sizeof(ExportRecord)));
      block->record = new (memory) ExportRecord{++last_id_, block->bytes, handle};
    }
    return SharedPlace{block->record_offset(), block->record->id,
                       static_cast<uint64_t>(static_cast<const std::byte*>(data) - block->base)};
  }

 private:
  Block* Holding(const void* data, size_t bytes) {
    const auto after = in_use_.upper_bound(static_cast<const std::byte*>(data));
    if (after == in_use_.begin()) return nullptr;
    Block& block = std::prev(after)->second;
    const auto offset = reinterpret_cast<uintptr_t>(data) - reinterpret_cast<uintptr_t>(block.base);
    return offset < block.bytes && bytes <= block.bytes - offset ? &block : nullptr;
  }

  std::mutex mutex_;
  std::map<const std::byte*, Block> in_use_;  // By base.
  std::vector<Block> freed_;
  uint64_t last_id_ = 0;
};

}  // namespace

absl::StatusOr<void*> GpuAllocate(Gpu& gpu, size_t bytes, GpuSpace space) {
  // No card is this large, and rounding up must not wrap.
  bytes = RoundUp(std::min<size_t>(bytes, size_t{1} << 60), kAlignment);
  if (void* data = Blocks::Get().TakeFromExisting(gpu, bytes, space)) return data;
  absl::StatusOr<void*> data = Blocks::Get().TakeFromNew(gpu, bytes, space);
  if (data.ok()) return data;
  CollectGpuMemory(kAwaitPeers);
  return Blocks::Get().TakeFromNew(gpu, bytes, space);
}

bool GpuFree(void* data) { return Blocks::Get().Free(data); }

void CollectGpuMemory(Duration patience) {
  const Deadline deadline = After(patience);
  for (Backoff backoff;; backoff.Pause()) {
    const bool last = Blocks::Get().ReturnFreed() || Clock::now() >= deadline;
    GpuImports::CloseAllFreed();
    if (last) return;
  }
}

absl::StatusOr<SharedPlace> ShareGpuMemory(const void* data, size_t bytes) {
  return Blocks::Get().Share(data, bytes);
}

absl::Status GpuBuffer::Fit(Gpu& gpu, size_t bytes, GpuSpace space) {
  if (bytes <= bytes_) return absl::OkStatus();
  // Doubling keeps a rising series of sizes from allocating at each call.
  const size_t grown = std::max(bytes, std::min(std::bit_ceil(bytes), 2 * bytes_));
  Release();
  HCCLX_ASSIGN_OR_RETURN(void* data, GpuAllocate(gpu, grown, space));
  data_ = static_cast<std::byte*>(data);
  bytes_ = grown;
  return absl::OkStatus();
}

void GpuBuffer::Release() {
  if (std::exchange(bytes_, 0) > 0) GpuFree(std::exchange(data_, nullptr));
}

}  // namespace hcclx
