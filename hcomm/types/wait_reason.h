#pragma once

#include <cstdint>

#include "transport/link.h"

namespace hcclx::inline types {

// Why a call cannot go on.
struct WaitReason {
  // The order matters: see final().
  enum class Kind : uint8_t {
    kQueued,  // Behind an earlier call of this rank, on another stream. There is no peer or link.
    kNone,
    kConnecting,
    kReceiving,
    kSending,
    kBufferFull,  // Messages that no receive has claimed are in the way, and fill HCCL_BUFFSIZE.
    kMismatch,
    kRevoked,  // The peer has failed, and taken back access to its memory.
    kDeviceFailed,
  };

  Kind kind = Kind::kQueued;
  uint32_t peer = 0;  // Its rank in the communicator.
  const transport::Link* link = nullptr;
  transport::Signature ours;  // These two are set for a mismatch.
  transport::Signature theirs;
  absl::Status device_error;

  // Polling again would change nothing.
  bool final() const { return kind >= Kind::kMismatch; }
};

}  // namespace hcclx::inline types
