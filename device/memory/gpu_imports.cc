#include "device/memory/gpu_imports.h"

#include <fcntl.h>
#include <unistd.h>

#include <vector>

#include "base/fd.h"
#include "base/lifetime.h"

namespace hcclx::device {
namespace {

struct AllImports {
  std::mutex mutex;
  std::map<std::pair<uint64_t, const Gpu*>, std::weak_ptr<GpuImports>> by_process;
};

std::vector<std::shared_ptr<GpuImports>> LiveImports() {
  auto& all = ProcessWide<AllImports>();
  std::vector<std::shared_ptr<GpuImports>> live;
  const std::lock_guard lock(all.mutex);
  for (const auto& [key, weak] : all.by_process) {
    if (std::shared_ptr<GpuImports> imports = weak.lock()) live.push_back(std::move(imports));
  }
  return live;
}

}  // namespace

absl::StatusOr<std::shared_ptr<GpuImports>> GpuImports::Of(uint64_t process, int arena, Gpu& gpu) {
  auto& all = ProcessWide<AllImports>();
  const std::lock_guard lock(all.mutex);
  std::erase_if(all.by_process, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<GpuImports>& known = all.by_process[{process, &gpu}];
  if (std::shared_ptr<GpuImports> imports = known.lock()) return imports;
  // A descriptor that came over a socket shares its locks with the owner's. A reopened one does
  // not.
  const StdioGuard guard;
  const int reopened = open(absl::StrCat("/proc/self/fd/", arena).c_str(), O_RDONLY | O_CLOEXEC);
  if (reopened < 0) return SystemError("cannot reopen the peer's shared memory");
  auto imports = std::make_shared<GpuImports>(reopened, gpu);
  known = imports;
  return imports;
}

void GpuImports::CloseAllFreed() {
  for (const std::shared_ptr<GpuImports>& imports : LiveImports()) {
    const std::lock_guard lock(imports->mutex_);
    imports->CloseFreed();
  }
}

bool GpuImports::AnyHas(const void* address) {
  for (const std::shared_ptr<GpuImports>& imports : LiveImports()) {
    const std::lock_guard lock(imports->mutex_);
    for (const auto& [id, block] : imports->opened_) {
      const auto base = reinterpret_cast<uintptr_t>(block.base.get());
      if (reinterpret_cast<uintptr_t>(address) - base < block.bytes) return true;
    }
  }
  return false;
}

GpuImports::~GpuImports() {
  opened_.clear();
  if (!keeps_locks_) close(arena_);
}

absl::StatusOr<std::shared_ptr<std::byte>> GpuImports::Open(const GpuIpcAddress& place,
                                                            size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!opened_.contains(place.id)) HCCLX_RETURN_IF_ERROR(OpenBlock(place));
  const auto found = opened_.find(place.id);
  if (found == opened_.end()) return nullptr;
  const Opened& block = found->second;
  if (place.offset > block.bytes || bytes > block.bytes - place.offset) {
    return Error(HCCL_E_MEMORY, "the peer offered memory that it does not have");
  }
  return std::shared_ptr<std::byte>(block.base, block.base.get() + place.offset);
}

absl::Status GpuImports::OpenBlock(const GpuIpcAddress& place) {
  CloseFreed();
  // The first look keeps us from unlocking a record that a newer block has taken over.
  if (Read(place.record).id != place.id) return absl::OkStatus();
  if (!Lock(place.record, F_RDLCK)) return SystemError("cannot lock the peer's shared memory");
  const ExportRecord record = Read(place.record);
  const absl::StatusOr<std::byte*> base =
      record.id == place.id ? gpu_.Import(record.handle) : nullptr;
  if (base.value_or(nullptr) == nullptr) {
    Lock(place.record, F_UNLCK);
    return base.status();
  }
  const auto close = [this, record = place.record](std::byte* imported) {
    if (gpu_.Close(imported)) {
      Lock(record, F_UNLCK);
    } else {
      keeps_locks_ = true;
    }
  };
  opened_[place.id] = {place.record, record.bytes, {*base, close}};
  return absl::OkStatus();
}

void GpuImports::CloseFreed() {
  std::erase_if(opened_,
                [&](const auto& entry) { return Read(entry.second.record).id != entry.first; });
}

ExportRecord GpuImports::Read(uint64_t record) const {
  ExportRecord contents{};
  const ssize_t got = pread(arena_, &contents, sizeof(contents), static_cast<off_t>(record));
  return got == sizeof(contents) ? contents : ExportRecord{};
}

bool GpuImports::Lock(uint64_t record, int16_t type) const {
  const struct flock range = {
      .l_type = type, .l_whence = SEEK_SET, .l_start = static_cast<off_t>(record), .l_len = 1};
  return fcntl(arena_, F_OFD_SETLK, &range) == 0;
}

}  // namespace hcclx::device
