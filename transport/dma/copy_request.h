// A receiver's request that the sender copy part of a zero-copy message for it.
#pragma once

#include <atomic>
#include <cstdint>

namespace hcclx::transport {

// Lies in memory that both map. The receiver has one at a time.
class CopyRequest {
 public:
  struct Range {
    uint32_t descriptor;  // The message's.
    uint32_t begin;       // The part to copy.
    uint32_t end;
    uint64_t remote_address;  // Where that part belongs.
  };
  enum class State : uint8_t { kIdle, kPosted, kClaimed, kDone };

  // The receiver's part. A request that is withdrawn, or that the sender cannot do, is undone.
  void Post(const Range& range) {
    range_ = range;
    state_.store(State::kPosted, std::memory_order_release);
  }
  void WithdrawIfUnclaimed() { Take(State::kIdle); }
  State state() const { return state_.load(std::memory_order_acquire); }

  // The sender's part. Null if none is posted.
  const Range* Claim() { return Take(State::kClaimed) ? &range_ : nullptr; }
  void Finish(bool done) {
    state_.store(done ? State::kDone : State::kIdle, std::memory_order_release);
  }

 private:
  // The load keeps a polling end from pulling the cache line away.
  bool Take(State next) {
    State posted = State::kPosted;
    return state_.load(std::memory_order_relaxed) == posted &&
           state_.compare_exchange_strong(posted, next, std::memory_order_acquire);
  }

  std::atomic<State> state_;
  Range range_;
};

}  // namespace hcclx::transport
