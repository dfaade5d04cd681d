// The sends and receives between this rank and one peer. They share a link, on which messages with
// one tag keep their order and those with different tags may pass each other.
//
// A message of up to kEagerBytes is sent at once, and set aside if it is in another's way. For a
// larger one, each end first sends the other an empty message: a request to send, and a clear to
// send. So its tiles travel only when a running receive will take them, and are never set aside.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "hcomm/executor/executor.h"
#include "hcomm/health/call.h"
#include "transport/device/stream.h"

namespace hcclx {

inline constexpr uint64_t kEagerBytes = 64 << 10;

// One send or receive.
struct Transfer {
  Call call;
  std::byte* data = nullptr;
  uint64_t bytes = 0;
};

// One that is under way.
struct Transit : Transfer {
  enum class Stage : uint8_t { kAnnouncing, kAwaitingPeer, kMoving };

  explicit Transit(const Transfer& transfer) : Transfer(transfer) {}

  bool eager() const { return bytes <= kEagerBytes; }

  Stage stage = eager() ? Stage::kMoving : Stage::kAnnouncing;
  uint32_t spins = 0;
  std::optional<uint64_t> ticket;
  uint64_t moved = 0;
  uint64_t mark = 0;
  Obstacle obstacle;
};

// What the mailboxes of a communicator share.
struct MailboxLimits {
  std::atomic<int64_t> room;                // In bytes, for what is set aside.
  std::atomic<bool> drop_unmatched{false};  // A receive that would wait for its send fails instead.
};

// Any thread may call any of these.
class Mailbox {
 public:
  Mailbox(Link& link, size_t slot_bytes, const GpuSteps* gpu, MailboxLimits& limits)
      : link_(link),
        gpu_(gpu),
        slot_bytes_(slot_bytes),
        networked_(link.queues()),
        limits_(limits) {}

  // Readies a new transfer. Before the next is readied, it must be done or admitted.
  void Ready(Transit& transfer) const { transfer.spins = SpinsFor(networked_); }

  // Gives the transfer its place among those of its tag and direction, if it has none.
  void Admit(Transit& transfer);

  // Whether no earlier transfer with its tag and direction is left.
  bool IsNext(const Transit& transfer);

  // Moves at most a tile. If blocked, the transfer's obstacle says why.
  Progress Advance(Transit& transfer, absl::Status& error);

  // After a failure: takes back all loans, and lets nothing move again.
  void Abandon();

  // Whether a message with this tag has come that no receive has claimed.
  bool Probe(uint32_t tag);

  // Sets aside what has come, to make room on the link. True if there was anything.
  bool Drain();

 private:
  // A tag, and whether this rank's receives or its sends are meant.
  using Key = uint64_t;

  struct Queue {
    uint64_t tickets = 0;
    uint64_t turn = 0;
  };

  // A message that was in the way of another tag's.
  struct Parcel {
    Signature signature;
    std::vector<std::byte> data;
  };

  Queue& QueueOf(Transit& transfer);
  Progress Step(Transit& transfer);
  Progress Send(Transit& transfer);
  Progress Take(Transit& transfer, const Signature& expected, size_t bytes);
  Progress Unpack(Transit& transfer, const Signature& expected, const Message& message,
                  size_t bytes);
  bool SetAside(const Message& message);
  bool SetAsideSome();
  Progress StopSending(Transit& transfer);
  Progress Stop(Transit& transfer, Obstacle::Kind kind);

  Link& link_;
  const GpuSteps* const gpu_;
  const size_t slot_bytes_;
  const bool networked_;
  MailboxLimits& limits_;
  SpinLock lock_;
  bool broken_ = false;
  absl::flat_hash_map<Key, Queue> queues_;  // Only those with transfers.
  std::map<Key, std::deque<Parcel>> parcels_;
};

}  // namespace hcclx
