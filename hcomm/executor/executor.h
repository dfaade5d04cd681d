// Runs a plan on the host or a card, a tile at a time, and can stop and resume at any step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "hcomm/executor/gpu_steps.h"
#include "hcomm/executor/obstacle.h"
#include "hcomm/executor/plan.h"
#include "hcomm/executor/reduce.h"
#include "transport/device/stream.h"

namespace hcclx {

// Where a buffer's chunks lie, in bytes.
struct Layout {
  struct Extent {
    uint64_t offset;
    uint64_t bytes;
  };

  std::byte* base = nullptr;
  uint64_t stride = 0;  // Zero for a buffer that holds one chunk, whatever its number.
  uint64_t chunk_bytes = 0;
  uint64_t total_bytes = 0;         // Cuts the last chunks short.
  const Extent* extents = nullptr;  // If set, one per chunk, in place of the three above.

  Extent Of(uint32_t chunk) const {
    if (extents != nullptr) [[unlikely]]
      return extents[chunk];
    const uint64_t offset = std::min(chunk * stride, total_bytes);
    return {offset, std::min(chunk_bytes, total_bytes - offset)};
  }
};

// What one call binds to a plan.
struct Job {
  Plan* plan = nullptr;
  Layout input;
  Layout output;
  uint64_t longest_chunk = 0;
  ReduceKernel kernel = nullptr;
  Signature signature;
  uint8_t element_shift = 0;  // log2 of the element size.
  bool in_place = false;
  bool count_per_pair = false;      // A message's signature carries its own chunk's count.
  Stores stores = Stores::kCached;  // For the output's size.
};

// Copies on the card if there is one. False if that has failed.
inline bool Copy(const GpuSteps* gpu, std::byte* to, const std::byte* from, size_t bytes,
                 Stores stores) {
  if (gpu != nullptr) [[unlikely]] {
    return gpu->Copy(to, from, bytes);
  }
  Copy(to, from, bytes, stores);
  return true;
}

// How often a call may look again, in all, for a message that is probably in flight. Catching it
// is far cheaper than stopping and resuming, and missing it costs about a microsecond.
inline uint32_t SpinsFor(bool networked) { return networked || Backoff::crowded() ? 0 : 32; }

inline const Message* PeekBriefly(Link& link, const Signature& expected, std::span<std::byte> into,
                                  uint32_t& spins) {
  const Message* message = nullptr;
  for (; (message = link.Peek(expected, into)) == nullptr && spins > 0; --spins) CpuRelax();
  return message;
}

// A loan ends in a wait for the peer, which takes longer than staging a shorter payload.
inline constexpr size_t kSmallestLoan = 2 << 10;

// In a crowd, that wait lasts until the peer has had a turn on a core. It is free for a sender that
// awaits a reply anyway, and dearest for one that receives nothing and so could run ahead.
inline bool WorthLending(size_t bytes, bool awaits_reply, bool sender_receives) {
  if (!Backoff::crowded()) return bytes >= kSmallestLoan;
  return awaits_reply || bytes >= (sender_receives ? 8 << 10 : 64 << 10);
}

// For a call that only moves data. A sender does not copy if it may lack a core, or for a payload
// that takes no longer than arranging it would.
inline constexpr size_t kSmallestSenderCopy = 64 << 10;
inline Copier CopierFor(size_t bytes, bool sender_receives) {
  if (bytes < kSmallestSenderCopy || Backoff::crowded()) return Copier::kReceiver;
  return sender_receives ? Copier::kSender : Copier::kBoth;
}

// Returns once the peer can no longer write to this rank's memory. It holds a loan for one tile, so
// one that takes longer than this is probably stopped.
inline constexpr Duration kDetachAfter = std::chrono::milliseconds(100);
void RecallLoans(Link& link, Deadline deadline);

class Executor {
 public:
  // Null for the host.
  explicit Executor(const GpuSteps* gpu) : gpu_(gpu) {}

  const GpuSteps* gpu() const { return gpu_; }

  // The job must outlive its run. False if the card has failed.
  bool Start(const Job& job) {
    job_ = &job;
    action_ = job.plan->actions.data();
    tile_offset_ = 0;
    signature_ = job.signature;
    spins_ = SpinsFor(!job.plan->queueing.empty());
    if (!job.plan->open || job.plan->scratch_slots > 0) [[unlikely]] {
      return MakeRoom();
    }
    try_exchange_ = job.plan->is_exchange && job.longest_chunk < kSmallestLoan && gpu_ == nullptr;
    return true;
  }

  // Runs to the end of a tile, or until it has to wait; then `obstacle` says for whom.
  Progress Run() {
    if (std::exchange(try_exchange_, false) && Exchange()) return Progress::kDone;
    return RunTile();
  }

  // Takes back a failed job's loans, waiting briefly for a peer that is using one.
  void Abandon();

  const Obstacle& obstacle() const { return obstacle_; }

 private:
  using Place = Plan::Place;
  using Action = Plan::Action;

  bool MakeRoom();
  bool OpenLinks();
  bool Exchange();
  Progress RunTile();
  bool Perform(const Action& action);
  bool Receive(const Action& action, size_t bytes);
  bool Reduce(const Action& action, size_t bytes);
  bool RunKernel(const Action& action, size_t bytes);
  bool ReserveDestinations(const Action& action, size_t bytes);
  void RunStreaming(const Action& action, size_t bytes);
  const Message* Await(const Place& peer, size_t bytes, std::byte* into);
  bool Settle();
  std::byte* AddressOf(const Place& place);
  Stores StoresOf(const Action& action) const {
    // A reduction in place has just read what it writes, so the line is in the cache anyway.
    const bool cached = !action.last_use || (job_->in_place && job_->kernel != nullptr);
    return cached ? Stores::kCached : job_->stores;
  }
  bool Stop(Obstacle::Kind kind, const Place& peer);

  const GpuSteps* const gpu_;
  const Job* job_ = nullptr;
  const Action* action_ = nullptr;
  uint64_t tile_offset_ = 0;
  size_t sources_ready_ = 0;
  uint32_t spins_ = 0;
  bool try_exchange_ = false;
  Signature signature_;
  Obstacle obstacle_;

  std::vector<const Message*> messages_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<uint8_t> replied_;
  std::vector<std::byte> scratch_;
  GpuBuffer gpu_scratch_;
};

}  // namespace hcclx
