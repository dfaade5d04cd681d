#include "transport/dma/kernel_copier.h"

#include <sys/uio.h>
#include <sys/utsname.h>

#include <cstring>

namespace hcclx {
namespace {

// The pid of a peer that has died can pass to another process.
constexpr Duration kTrustPidFor = std::chrono::milliseconds(1);

// Before Linux 5.11, a fork in the peer could turn a write that was under way to the child's page.
bool WritesSurviveAFork() {
  utsname system{};
  return uname(&system) == 0 && strverscmp(system.release, "5.11") >= 0;
}

}  // namespace

KernelCopier::KernelCopier(int pid, const Passport& passport)
    : pid_(WritesSurviveAFork() ? pid : 0), passport_(&passport) {}

bool KernelCopier::Read(uint64_t address, std::span<std::byte> into) {
  return ConfirmPeer() && Move(process_vm_readv, address, into.data(), into.size());
}

bool KernelCopier::Write(uint64_t address, std::span<const std::byte> data) {
  return ConfirmPeer() && Move(process_vm_writev, address, data.data(), data.size());
}

template <typename Call>
bool KernelCopier::Move(Call call, uint64_t address, const void* own, size_t bytes) {
  const iovec here = {const_cast<void*>(own), bytes};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const iovec there = {reinterpret_cast<void*>(address), bytes};
  if (usable() && call(pid_, &here, 1, &there, 1, 0) != static_cast<ssize_t>(bytes)) GiveUp();
  return usable();
}

bool KernelCopier::ConfirmPeer() {
  const Clock::time_point now = Clock::now();
  if (!usable() || now < confirm_at_) return usable();
  confirm_at_ = now + kTrustPidFor;
  Passport seen = {};
  if (Move(process_vm_readv, passport_->address, &seen, sizeof(seen)) &&
      (seen.process != passport_->process || seen.address != passport_->address)) {
    GiveUp();
  }
  return usable();
}

}  // namespace hcclx
