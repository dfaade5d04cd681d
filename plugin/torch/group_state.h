// A communicator and its queues: one for collectives, and one for each peer, direction and tag that
// has messages in flight, since PyTorch lets those pass each other.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "base/lifetime.h"
#include "plugin/torch/op_queue.h"

namespace hcclx::pytorch {

struct MessageKey {
  static constexpr int kAnyPeer = -1;

  bool sends;
  int peer;
  int tag;

  auto operator<=>(const MessageKey&) const = default;
};

class GroupState : public std::enable_shared_from_this<GroupState> {
 public:
  // Takes over `comm`.
  static std::shared_ptr<GroupState> Create(HcclComm comm, Milliseconds timeout);

  // Ends every group and callback, so that no thread of ours meets a finalizing interpreter.
  static void CloseAll(InterruptCheck check_interrupt);

  GroupState(HcclComm comm, Milliseconds timeout);

  int rank() const { return static_cast<int>(rank_); }
  int size() const { return static_cast<int>(size_); }
  uint64_t collectives_issued() const { return collectives_issued_; }
  Milliseconds timeout() const { return timeout_; }
  void SetTimeout(Milliseconds timeout);

  // Gives a collective its own timeout.
  void SetOperationTimeout(Operation& operation, Milliseconds timeout);

  // Queues a message, or with no key a collective. Follow it with Start or Wait on the queue.
  std::shared_ptr<OpQueue> Push(std::shared_ptr<Operation> operation,
                                std::optional<MessageKey> key);

  void HostBarrier(Milliseconds timeout, InterruptCheck check_interrupt);

  // The group of those ranks that call this in time. Aborts this one.
  std::shared_ptr<GroupState> Shrink(Milliseconds timeout, InterruptCheck check_interrupt);

  HcclResult AsyncError();
  void Abort();

  // Waits for the collectives in flight, which the group's timeout bounds.
  void FlushCollectives(InterruptCheck check_interrupt);

  // Gives what is in flight a moment to end, aborts it if it does not, and frees everything.
  void Close();

 private:
  void Close(Clock::time_point grace_ends);
  void CallInterruptibly(std::function<void()> call, InterruptCheck check_interrupt);
  std::shared_ptr<OpQueue> QueueFor(MessageKey key);
  HcclResult ApplyTimeout(Milliseconds timeout);
  bool inherited() const { return generation_ != ForkGeneration(); }
  void RequireOpen() const;

  HcclComm comm_;
  const uint32_t generation_ = ForkGeneration();
  uint32_t rank_ = 0;
  uint32_t size_ = 0;
  std::atomic<Milliseconds> timeout_;
  std::atomic<uint64_t> collectives_issued_{0};
  std::atomic<int> blocking_calls_{0};
  const std::shared_ptr<OpQueue> collectives_;

  std::mutex mutex_;
  std::atomic<bool> closed_{false};
  std::map<MessageKey, std::shared_ptr<OpQueue>> messages_;
};

}  // namespace hcclx::pytorch
