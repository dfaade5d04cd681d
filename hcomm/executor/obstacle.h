#pragma once

#include <cstdint>

#include "transport/link.h"

namespace hcclx {

// Why a call cannot go on.
struct Obstacle {
  enum class Kind : uint8_t {
    kQueued,  // Behind an earlier call of this rank, on another stream. There is no peer or link.
    kConnecting,
    kReceiving,
    kSending,
    kBufferFull,  // Messages that no receive has claimed are in the way, and fill HCCL_BUFFSIZE.
    kMismatch,
    kRevoked,  // The peer has failed, and taken back memory that it had lent.
  };

  Kind kind = Kind::kQueued;
  uint32_t peer = 0;  // Its rank in the communicator.
  const Link* link = nullptr;
  Signature ours;  // These two are set for a mismatch.
  Signature theirs;

  bool final() const { return kind == Kind::kMismatch || kind == Kind::kRevoked; }
};

}  // namespace hcclx
