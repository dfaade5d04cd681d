// A communicator and its queues: one for collectives, and one for each peer, direction and tag that
// has messages in flight, since PyTorch lets those pass each other.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/lifetime.h"
#include "plugin/torch/op_queue.h"

namespace hcclx::pytorch {

// Where a group's ranks meet new ones, and how many they then are.
struct Growth {
  HcclRootInfo root;
  int size;
};

class GroupState : public std::enable_shared_from_this<GroupState> {
 public:
  // Takes over `comm`.
  static std::shared_ptr<GroupState> Create(HcclComm comm, Milliseconds timeout);

  // The new rank's side of Replace. `group_timeout` is as in Create.
  static std::shared_ptr<GroupState> Join(const Growth& growth, int rank, Milliseconds timeout,
                                          Milliseconds group_timeout);

  // Ends every group and callback, so that no thread of ours meets a finalizing interpreter.
  static void CloseAll(bool failing, InterruptCheck check_interrupt);

  GroupState(HcclComm comm, Milliseconds timeout);

  int rank() const { return static_cast<int>(rank_); }
  int size() const { return static_cast<int>(size_); }
  uint64_t collectives_issued() const { return collectives_issued_; }
  Milliseconds timeout() const { return timeout_; }
  void SetTimeout(Milliseconds timeout);

  // Gives a collective its own timeout.
  void SetOperationTimeout(Operation& operation, Milliseconds timeout);

  // Follow it with Start or Wait on the queue that it returns.
  std::shared_ptr<OpQueue> Push(std::shared_ptr<Operation> operation);

  void HostBarrier(Milliseconds timeout, InterruptCheck check_interrupt);

  // The group of those ranks that call this in time, and of the new ranks if all of them and all
  // the old ones do. Aborts this one.
  std::shared_ptr<GroupState> Replace(const std::optional<Growth>& growth, Milliseconds timeout,
                                      InterruptCheck check_interrupt);
  // The ranks that a group which was shrunk from this one lacks.
  std::vector<int64_t> RanksMissingIn(const GroupState& survivors) const;

  HcclResult AsyncError();
  void Abort();

  // Waits for what is in flight, frees everything, and warns of each kind of work that it dropped.
  //
  // Collectives and sends have the group's timeout. Receives have until none has moved for two
  // seconds. If the program is `failing`, or left a wait by an interrupt, all have two seconds.
  // Then, or at an interrupt, the group is aborted.
  //
  // Returns an error of which the program would not learn otherwise, such as that the ranks' calls
  // differed. Throws only what `check_interrupt` throws.
  [[nodiscard]] std::exception_ptr Close(bool failing, InterruptCheck check_interrupt);

  // For where nobody can catch an error: prints it.
  void CloseOrWarn(bool failing, InterruptCheck check_interrupt);

 private:
  friend class DirectCall;

  using Queues = std::vector<std::shared_ptr<OpQueue>>;
  enum class Which : uint8_t { kAll, kReceives, kCollectivesAndSends };

  Queues SelectQueues(Which which);
  void StopAccepting();
  bool FinishCollectivesAndSends(Clock::time_point deadline, InterruptCheck check_interrupt);
  void SubmitReceives(Clock::time_point deadline, InterruptCheck check_interrupt);
  std::exception_ptr Destroy(Clock::time_point deadline, InterruptCheck check_interrupt,
                             std::exception_ptr& interrupt);
  size_t WarnOfFailures(Which which, const char* what);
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
  std::atomic<bool> closing_{false};
  std::atomic<bool> closed_{false};  // It takes no more operations.
  bool aborted_ = false;
  bool destroyed_ = false;
  std::map<MessageKey, std::shared_ptr<OpQueue>> messages_;
  Queues spare_queues_;
  size_t collect_spares_at_ = 0;
};

}  // namespace hcclx::pytorch
