// Operations that run one after another on one stream. A thread that waits for one runs the queue
// itself, so a blocking call changes no thread. The pool runs only what nobody is waiting for.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "plugin/torch/runtime.h"

namespace hcclx::pytorch {

enum class StepResult : uint8_t {
  kFinished,
  kQueued,  // The step put one call on the stream, which must end before the next step.
  kRetry,   // Try the step again.
};

struct Operation {
  using Step = std::function<StepResult(HcclComm, aclrtStream)>;

  // Any thread may run the next one. They own the tensors, and are dropped when the operation ends.
  std::vector<Step> steps;
  // Runs after them, even if one throws.
  std::function<void()> epilogue;

  std::atomic<bool> done{false};
  std::exception_ptr error;  // Read it once done.

 private:
  friend class OpQueue;

  size_t next_step_ = 0;
  bool on_stream_ = false;
  std::function<void()> callback_;
  bool callback_in_order_ = true;
};

// Nothing that can take the GIL, such as releasing a tensor, happens under a queue's lock.
class OpQueue : public std::enable_shared_from_this<OpQueue> {
 public:
  explicit OpQueue(HcclComm comm);

  // Follow it with Start or Wait.
  void Push(std::shared_ptr<Operation> operation);

  // Does what can be done without waiting, and sees that the rest happens with no further call.
  void Start();

  // Does what can be done without waiting.
  void Poll();

  // False if the deadline came first. The operation then goes on, as it does after an interruption.
  bool Wait(const Operation& operation, Clock::time_point deadline, InterruptCheck check_interrupt);

  // Waits for everything that has been pushed.
  bool Flush(Clock::time_point deadline, InterruptCheck check_interrupt);

  // Has the pool call `callback` when the operation is done. False if it is done already.
  bool WhenDone(Operation& operation, std::function<void()> callback);

  // Has the pool finish the queued operations.
  void RunInBackground();

  bool idle();

  // The queue must be idle, and stay so.
  void Close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  bool AdvanceFirst(Lock& lock, Milliseconds max_wait);
  bool Advance(Operation& operation, Milliseconds max_wait);
  bool StreamIsDone(Milliseconds max_wait);
  void RunInBackgroundLocked();

  HcclComm comm_;
  aclrtStream stream_ = nullptr;

  std::mutex mutex_;
  std::condition_variable driver_left_;
  std::deque<std::shared_ptr<Operation>> operations_;
  bool driven_ = false;  // A thread is advancing the first operation.
  bool in_background_ = false;
};

}  // namespace hcclx::pytorch
