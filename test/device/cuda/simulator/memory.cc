#include "test/device/cuda/simulator/memory.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace hcclx::simulator {
namespace {

using Kind = Allocation::Kind;

struct Handle {
  pid_t owner;
  int file;
  ino_t inode;
  size_t bytes;
  int gpu;  // Among all of the machine's.
};

std::mutex mutex;

std::map<CUdeviceptr, Allocation>& Allocations() {
  static auto* const all = new std::map<CUdeviceptr, Allocation>;
  return *all;
}

// A GPU's freed addresses stay reserved, and go to its next allocation or import of that size.
std::multimap<size_t, void*>& FreedAddresses() {
  static auto* const freed = new std::multimap<size_t, void*>;
  return *freed;
}

void* TakeGpuAddresses(size_t bytes) {
  if (const auto freed = FreedAddresses().extract(bytes)) return freed.mapped();
  return mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

ino_t InodeOf(int file) {
  struct stat facts {};
  fstat(file, &facts);
  return facts.st_ino;
}

CUdeviceptr Map(int ordinal, int file, size_t bytes, Kind kind) {
  void* contents = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  const std::lock_guard lock(mutex);
  void* seen = kind == Kind::kPinned ? contents : TakeGpuAddresses(bytes);
  if (contents == MAP_FAILED || seen == MAP_FAILED) Undefined("the simulator cannot map memory");
  const auto base = std::bit_cast<CUdeviceptr>(seen);
  Allocations()[base] = {base, bytes, static_cast<std::byte*>(contents), ordinal, file, kind};
  return base;
}

}  // namespace

void Undefined(const char* what) {
  std::fprintf(stderr, "simulated CUDA: %s\n", what);
  std::abort();
}

std::optional<Allocation> Find(CUdeviceptr address, size_t bytes) {
  const std::lock_guard lock(mutex);
  const auto after = Allocations().upper_bound(address);
  if (after == Allocations().begin()) return std::nullopt;
  const Allocation& found = std::prev(after)->second;
  if (address - found.base >= found.bytes) return std::nullopt;
  if (address - found.base + bytes > found.bytes) Undefined("an access runs past its allocation");
  return found;
}

size_t BytesInUse(int ordinal) {
  const std::lock_guard lock(mutex);
  size_t bytes = 0;
  for (const auto& [base, allocation] : Allocations()) {
    if (allocation.ordinal == ordinal && allocation.kind <= Kind::kPool) bytes += allocation.bytes;
  }
  return bytes;
}

CUdeviceptr Allocate(int ordinal, size_t bytes, Kind kind) {
  const int file = memfd_create("simulated-cuda", MFD_CLOEXEC);
  if (ftruncate(file, static_cast<off_t>(bytes)) != 0) Undefined("the simulator is out of files");
  return Map(ordinal, file, bytes, kind);
}

// An importer holds a shared lock on the file.
CUresult Release(CUdeviceptr base, Kind kind) {
  const std::optional<Allocation> found = Find(base);
  if (!found || found->base != base || found->kind != kind) Undefined("a bad pointer was freed");
  if (kind == Kind::kDevice && flock(found->file, LOCK_EX | LOCK_NB) != 0) {
    Undefined("memory was freed while another process had it open");
  }
  const std::lock_guard lock(mutex);
  Allocations().erase(base);
  munmap(found->contents, found->bytes);
  if (kind != Kind::kPinned) FreedAddresses().emplace(found->bytes, std::bit_cast<void*>(base));
  close(found->file);
  return CUDA_SUCCESS;
}

CUresult Export(CUdeviceptr base, int only_visible, CUipcMemHandle& handle) {
  const std::optional<Allocation> found = Find(base);
  if (!found || found->base != base || found->kind != Kind::kDevice)
    return CUDA_ERROR_INVALID_VALUE;
  const Handle facts = {getpid(), found->file, InodeOf(found->file), found->bytes,
                        only_visible < 0 ? found->ordinal : only_visible};
  std::memcpy(&handle, &facts, sizeof(facts));
  return CUDA_SUCCESS;
}

CUresult Import(int ordinal, int only_visible, const CUipcMemHandle& handle, bool peer_access,
                CUdeviceptr& base) {
  Handle facts{};
  std::memcpy(&facts, &handle, sizeof(facts));
  if (facts.owner == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (only_visible >= 0 && facts.gpu != only_visible) return CUDA_ERROR_INVALID_DEVICE;
  if (only_visible < 0 && facts.gpu != ordinal && !peer_access)
    return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  const std::string path =
      "/proc/" + std::to_string(facts.owner) + "/fd/" + std::to_string(facts.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return CUDA_ERROR_INVALID_HANDLE;  // The owner has exited.
  if (InodeOf(file) != facts.inode || flock(file, LOCK_SH | LOCK_NB) != 0) {
    Undefined("the handle of freed memory was opened");
  }
  base = Map(ordinal, file, facts.bytes, Kind::kImported);
  return CUDA_SUCCESS;
}

}  // namespace hcclx::simulator
