// What one rank of one communicator has done and what has gone wrong. Operations report here, and
// the node answers its peers from it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/backoff.h"
#include "hcomm/executor/obstacle.h"
#include "hcomm/health/call.h"
#include "hcomm/health/history.h"
#include "hcomm/health/node.h"
#include "transport/device/stream.h"

namespace hcclx {

class Book;
struct Stall;

struct Membership {
  uint64_t id = 0;  // The same on every member, and unique in the job.
  std::string name;
  std::vector<uint32_t> job_ranks;  // Each member's index in the roster.
  uint32_t rank = 0;
};

// When nothing has moved for this long, Close drops unmatched receives, and Resume all calls.
inline constexpr Duration kDrainPatience = std::chrono::seconds(2);

// The part of a book that every call touches.
struct Tally {
  std::atomic<bool> troubled{false};
  std::atomic<bool> failed_here{false};
  History history;
};

// Any thread may call any of these.
class Ledger {
 public:
  static std::shared_ptr<Ledger> Open(std::shared_ptr<Node> node, Membership membership,
                                      Duration exec_timeout);

  Ledger(std::shared_ptr<Node> node, std::shared_ptr<Book> book);
  ~Ledger();

  const Membership& membership() const { return membership_; }
  const std::shared_ptr<Node>& node() const { return node_; }
  void SetExecTimeout(Duration timeout);

  // The link stays valid until Close. Only its traffic() is read.
  void AddLink(Lane lane, uint32_t peer, const char* transport, const Link& link);

  // How the node's thread sets a peer's messages aside, when they fill the link. True if it did.
  void SetDrain(std::function<bool(uint32_t peer)> drain);

  // The members below are on the path of every call: inline, with no atomic read-modify-write.

  // One thread at a time calls these three.
  uint64_t next_sequence() const { return tally_.history.next_sequence(); }
  void Number(Signature& signature, uint32_t label) { tally_.history.Number(signature, label); }
  void Issued(const Call& call) { tally_.history.Add(call); }
  // By the thread that ran the call. For Lane::kMessage there may be several at once.
  void Completed(const Call& call) { tally_.history.Complete(call); }

  // True once a call of this rank has failed or it has aborted. New calls are then refused.
  bool failed_here() const { return tally_.failed_here.load(std::memory_order_relaxed); }
  // While false, no call needs to ask MayRun.
  bool troubled() const { return tally_.troubled.load(std::memory_order_relaxed); }

  // An error if the call must fail; false while an injected fault holds it back.
  absl::StatusOr<bool> MayRun(const Call& call);

  // The diagnosis, or ok. It may be known before any call of this rank has failed.
  absl::Status error() const;

  // This rank gives up, for a cause of its own, and tells the others. Does not wait.
  void Fail(absl::Status cause);

  // These two block.
  absl::Status HostBarrier(int32_t timeout_ms);
  // Gives up, and agrees with the other survivors on a new communicator.
  absl::StatusOr<Membership> Shrink(Duration timeout);

  // The program is destroying the communicator, and waits for the queued calls.
  void BeginClosing();
  // This rank leaves the communicator on purpose. Calls that still run fail.
  void Close();
  // After Close: an error if a neighbour's calls have differed from this rank's. Blocks briefly.
  absl::Status CompareLastCalls();

 private:
  friend class Vigil;

  // Ends a call with the book's verdict.
  absl::Status Condemn(const Call& call);

  const std::shared_ptr<Node> node_;
  const std::shared_ptr<Book> book_;
  Tally& tally_;
  const Membership& membership_;
  std::mutex barrier_mutex_;
  std::mutex shrink_mutex_;
  bool shrunk_ = false;
};

// The stream task of a call.
class CommTask : public Task {
 public:
  // Nothing if an earlier message of this rank could take its place.
  virtual std::optional<QueuedCall> AsQueued() const = 0;
};

// Watches over one running call. Used by one thread at a time; at most 32 bytes.
class Vigil {
 public:
  // Call after progress, and when the call ends, however it does.
  void Advanced() {
    polls_ = 0;
    if (stall_ != nullptr) [[unlikely]] {
      Withdraw();
    }
  }

  // Call after each poll that made none; nearly free while the wait is short. An error is the
  // diagnosis, which the ledger has recorded and logged: the call must end with it. Even for a
  // final obstacle it takes some calls to find.
  absl::Status Blocked(Ledger& ledger, const Call& call, const Obstacle& obstacle,
                       const Stream* stream) {
    if (++polls_ < kFreePolls) return absl::OkStatus();
    return Check(ledger, call, obstacle, stream);
  }

 private:
  static constexpr uint64_t kFreePolls = 8;

  absl::Status Check(Ledger& ledger, const Call& call, const Obstacle& obstacle,
                     const Stream* stream);
  void Withdraw();

  uint64_t polls_ = 0;
  Stall* stall_ = nullptr;
  Clock::time_point since_;
  Clock::time_point checked_;
};
static_assert(sizeof(Vigil) <= 32);

}  // namespace hcclx
