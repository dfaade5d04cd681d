// Runs a plan on the host or a GPU, a tile at a time, and can stop and resume at any step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "device/stream/stream.h"
#include "hcomm/executor/plan.h"
#include "hcomm/executor/tile_io.h"

namespace hcclx::executor {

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
struct BoundCall {
  Plan* plan = nullptr;
  Layout input;
  Layout output;
  uint64_t longest_chunk = 0;
  device::ReduceKernel kernel = nullptr;
  Signature signature;
  uint8_t element_shift = 0;  // log2 of the element size.
  bool in_place = false;
  bool count_per_pair = false;  // A message's signature carries its own chunk's count.
  StorePolicy stores = StorePolicy::kCached;  // For the output's size.
};

class Executor {
 public:
  explicit Executor(device::Device& device)
      : io_(device), zero_copy_bytes_(device.traits.zero_copy_bytes) {}

  TileIo& io() { return io_; }

  // The call must outlive its run. False if the device has failed.
  bool Start(const BoundCall& bound) {
    bound_ = &bound;
    action_ = bound.plan->actions.data();
    tile_offset_ = 0;
    signature_ = bound.signature;
    io_.StartCall(!bound.plan->polled_links.empty());
    if (!bound.plan->open || bound.plan->scratch_slots > 0) [[unlikely]] {
      return AllocateScratch();
    }
    try_small_allreduce_ = bound.plan->is_small_allreduce && bound.longest_chunk < zero_copy_bytes_;
    return true;
  }

  // Runs to the end of a tile, or until it has to wait; then `io` says for whom.
  device::Progress Run() {
    if (std::exchange(try_small_allreduce_, false) && RunSmallAllReduce())
      return device::Progress::kDone;
    return RunTile();
  }

  // Takes a failed call's buffers back from its peers.
  void Abandon();

 private:
  using BoundOperand = Plan::BoundOperand;
  using Action = Plan::Action;
  using Kind = WaitReason::Kind;

  bool AllocateScratch();
  bool OpenLinks();
  bool RunSmallAllReduce();
  device::Progress RunTile();
  bool Perform(const Action& action);
  bool Reduce(const Action& action, size_t bytes);
  bool RunKernel(const Action& action, size_t bytes);
  bool ReserveDestinations(const Action& action, size_t bytes);
  const Message* PeekMatching(const BoundOperand& peer, size_t bytes);
  bool FlushLinks();
  std::byte* AddressOf(const BoundOperand& operand);
  StorePolicy StorePolicyOf(const Action& action) const {
    // A reduction in place has just read what it writes, so the line is in the cache anyway.
    const bool cached = !action.last_use || !io_.device().traits.is_host ||
                        (bound_->in_place && bound_->kernel != nullptr);
    return cached ? StorePolicy::kCached : bound_->stores;
  }
  bool BlockOn(Kind kind, const BoundOperand& peer) {
    return io_.BlockOn(kind, peer.link, peer.index) == Kind::kNone;
  }

  TileIo io_;
  const uint64_t zero_copy_bytes_;
  const BoundCall* bound_ = nullptr;
  const Action* action_ = nullptr;
  uint64_t tile_offset_ = 0;
  size_t sources_ready_ = 0;
  bool try_small_allreduce_ = false;
  Signature signature_;

  std::vector<const Message*> messages_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<uint8_t> replied_;
  device::DeviceBuffer scratch_;
};

}  // namespace hcclx::executor
