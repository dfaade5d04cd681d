// Reaches memory that a peer process does not share, by process_vm_readv and process_vm_writev.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/clock.h"

namespace hcclx {

// Lies in memory that both map. A process that has it at `address` is the one that wrote it.
struct Passport {
  uint64_t process;
  uint64_t address;
};

class KernelCopier {
 public:
  KernelCopier() = default;
  // A pid of zero can never be reached. The peer fills its passport in before it lends anything.
  KernelCopier(int pid, const Passport& passport);

  // Until a copy has failed. Many systems forbid them all, and some kinds of memory refuse them.
  bool usable() const { return pid_ != 0; }
  void GiveUp() { pid_ = 0; }

  // After a failure, any part may have been copied.
  bool Read(uint64_t address, std::span<std::byte> into);
  bool Write(uint64_t address, std::span<const std::byte> data);

 private:
  template <typename Call>
  bool Move(Call call, uint64_t address, const void* own, size_t bytes);
  bool ConfirmPeer();

  int pid_ = 0;
  const Passport* passport_ = nullptr;
  Clock::time_point confirm_at_;
};

}  // namespace hcclx
