// Opaque handles for the C interface. None is ever reused, so a stale one is an error, not a crash.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "base/lifetime.h"

namespace hcclx::inline base {

namespace internal {
inline std::atomic<uintptr_t> next_handle{0x4843'0000'0000};
}  // namespace internal

template <typename T>
class HandleTable {
 public:
  static void* Add(std::shared_ptr<T> object) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): handles are never dereferenced.
    void* handle = reinterpret_cast<void*>(internal::next_handle.fetch_add(kStride));
    Table& table = ProcessWide<Table>();
    const std::lock_guard lock(table.mutex);
    table.objects.emplace(handle, std::move(object));
    return handle;
  }

  // Null if the handle is unknown. Threads that used Peek keep the object alive for a while, so the
  // caller must release its resources explicitly.
  static std::shared_ptr<T> Remove(const void* handle) {
    Table& table = ProcessWide<Table>();
    const std::lock_guard lock(table.mutex);
    auto node = table.objects.extract(handle);
    if (!node) return nullptr;
    removals_.fetch_add(1, std::memory_order_release);
    return std::move(node.mapped());
  }

  static std::shared_ptr<T> Find(const void* handle) {
    Table& table = ProcessWide<Table>();
    const std::lock_guard lock(table.mutex);
    const auto found = table.objects.find(handle);
    return found == table.objects.end() ? nullptr : found->second;
  }

  // Find without a lock or a reference count, for hot paths. The result is good until this thread's
  // next Peek.
  [[gnu::always_inline]] static T* Peek(const void* handle) {
    Recent& recent = PerThread<Cache>()[reinterpret_cast<uintptr_t>(handle) / kStride % kCached];
    const uint64_t removals = removals_.load(std::memory_order_acquire);
    if (recent.handle != handle || recent.removals != removals) [[unlikely]] {
      Refresh(recent, handle, removals);
    }
    return recent.object.get();
  }

  static std::vector<std::pair<const void*, std::shared_ptr<T>>> All() {
    Table& table = ProcessWide<Table>();
    const std::lock_guard lock(table.mutex);
    return {table.objects.begin(), table.objects.end()};
  }

 private:
  static constexpr uintptr_t kStride = 16;
  static constexpr size_t kCached = 8;

  struct Table {
    std::mutex mutex;
    std::unordered_map<const void*, std::shared_ptr<T>> objects;
  };
  struct Recent {
    const void* handle = nullptr;
    uint64_t removals = 0;
    std::shared_ptr<T> object;
  };
  using Cache = std::array<Recent, kCached>;

  [[gnu::cold, gnu::noinline]] static void Refresh(Recent& recent, const void* handle,
                                                   uint64_t removals) {
    recent = {handle, removals, Find(handle)};
  }

  static inline std::atomic<uint64_t> removals_{0};
};

}  // namespace hcclx::inline base
