// The environment variables that inject out-of-memory errors and faults of whole ranks.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/status.h"

namespace hcclx::fault {

struct OomTrigger {
  uint64_t count = 0;   // This call and all later ones fail. Zero: off.
  std::string file;     // A call fails if this exists. Empty: off.
  bool repeat = false;  // The file fails every call, not just one.
  // The variables that gave `count` and `file`, for the message.
  std::string count_variable;
  std::string file_variable;

  bool armed() const { return count != 0 || !file.empty(); }
};

struct OomSettings {
  OomTrigger op, allocator, hccl;
};

absl::StatusOr<OomSettings> ReadOomSettings();

// One item of HCCLX_FAULT, such as "delay:rank=2:call=10:ms=500".
struct Fault {
  enum class Kind : uint8_t { kDelay, kStall, kKill, kDisconnect };

  Kind kind = Kind::kDelay;
  uint32_t rank = 0;          // In the job.
  uint64_t call = 0;          // A collective's sequence number.
  bool repeats = false;       // At every later call too.
  Duration delay = kForever;  // How long the call is held back.
  std::string text;
};

absl::StatusOr<std::vector<Fault>> ReadFaults();

}  // namespace hcclx::fault
