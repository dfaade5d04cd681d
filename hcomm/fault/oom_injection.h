// Out-of-memory errors on demand, so that users can test their handling. Each check is one load and
// one branch while no hook is set.
#pragma once

#include <atomic>
#include <cstdint>

#include "base/status.h"
#include "hcomm/fault/fault_settings.h"

namespace hcclx::fault {

// Starts every hook afresh with these triggers.
void ArmOomInjection(const OomSettings& settings);

namespace internal {
enum class OomHook : uint8_t { kOp, kAllocator, kHccl };
inline std::atomic<bool> oom_armed{false};
absl::Status CountTowardsOom(OomHook hook, int32_t device);

inline absl::Status CheckOom(OomHook hook, int32_t device) {
  if (oom_armed.load(std::memory_order_relaxed)) [[unlikely]]
    return CountTowardsOom(hook, device);
  return absl::OkStatus();
}
}  // namespace internal

// Call once for each HCCL operator call.
inline absl::Status CheckInjectedHcclOom() {
  return internal::CheckOom(internal::OomHook::kHccl, 0);
}

// Call once for each other task that the user queues.
inline absl::Status CheckInjectedOpOom(int32_t device) {
  return internal::CheckOom(internal::OomHook::kOp, device);
}

// Call once for each aclrtMalloc.
inline absl::Status CheckInjectedAllocatorOom(int32_t device) {
  return internal::CheckOom(internal::OomHook::kAllocator, device);
}

}  // namespace hcclx::fault
