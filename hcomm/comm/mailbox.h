// The sends and receives between this rank and one peer. They share a link, on which messages with
// one tag keep their order and those with different tags may pass each other.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "hcomm/executor/executor.h"
#include "hcomm/health/call.h"
#include "transport/device/stream.h"

namespace hcclx {

// One send or receive.
struct Transfer {
  Call call;
  std::byte* data = nullptr;
  uint64_t bytes = 0;
};

// One that is under way.
struct Transit : Transfer {
  explicit Transit(const Transfer& transfer) : Transfer(transfer) {}

  std::optional<uint64_t> ticket;
  uint64_t moved = 0;
  uint64_t mark = 0;
  uint32_t spins = 0;
  Obstacle obstacle;
};

// Any thread may call any of these.
class Mailbox {
 public:
  Mailbox(Link& link, size_t slot_bytes, const GpuSteps* gpu)
      : link_(link), gpu_(gpu), slot_bytes_(slot_bytes), networked_(link.queues()) {}

  // Readies a new transfer. Before the next is readied, it must be done or admitted.
  void Ready(Transit& transfer) const { transfer.spins = SpinsFor(networked_); }

  // Gives the transfer its place among those of its tag and direction, if it has none.
  void Admit(Transit& transfer);

  // Moves at most a tile. If blocked, the transfer's obstacle says why.
  Progress Advance(Transit& transfer);

  // After a failure: takes back all loans, and lets nothing move again.
  void Abandon();

  // Whether a message with this tag has come that no receive has claimed.
  bool Probe(uint32_t tag);

 private:
  struct Queue {
    uint32_t tag = 0;
    bool receives = false;
    bool running = false;  // The transfer whose turn it is has reached the head of its stream.
    uint64_t tickets = 0;
    uint64_t turn = 0;
  };

  // A tile that was in the way of another tag's.
  struct Parcel {
    Signature signature;
    std::vector<std::byte> data;
  };

  Queue* FindQueue(uint32_t tag, bool receives);
  Queue& QueueOf(Transit& transfer);
  Progress Send(Transit& transfer);
  Progress Receive(Transit& transfer);
  Progress Unpack(Transit& transfer, const Message& message, size_t bytes);
  bool SetAside(const Message& message);
  Progress Stop(Transit& transfer, Obstacle::Kind kind);

  Link& link_;
  const GpuSteps* const gpu_;
  const size_t slot_bytes_;
  const bool networked_;
  SpinLock lock_;
  bool broken_ = false;
  std::vector<Queue> queues_;  // Only those with transfers.
  std::map<uint32_t, std::deque<Parcel>> parcels_;
};

}  // namespace hcclx
