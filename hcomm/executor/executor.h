// Runs a plan on the host or a GPU, a tile at a time, and can stop and resume at any step.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "device/stream/stream.h"
#include "hcomm/executor/bound_call.h"
#include "hcomm/executor/tile_io.h"

namespace hcclx::executor {

class Executor {
 public:
  explicit Executor(device::Device& device) : io_(device) {}

  TileIo& io() { return io_; }

  // The call must outlive its run. Its first `done` actions have been performed already, which
  // only a call of one tile and no scratch may say. False if the device has failed.
  bool Start(const BoundCall& bound, size_t done = 0) {
    bound_ = &bound;
    action_ = bound.plan->actions.data() + done;
    pass_offset_ = 0;
    lag_bytes_ = bound.longest_chunk > bound.plan->tile_bytes ? bound.plan->tile_bytes : 0;
    signature_ = bound.signature;
    io_.StartCall(!bound.plan->polled_links.empty());
    if (!bound.plan->open || bound.plan->scratch_slots > 0) [[unlikely]] {
      return AllocateScratch();
    }
    return true;
  }

  // Runs to the end of a pass, or until it has to wait; then `io` says for whom.
  device::Progress Run();

  // Takes a failed call's buffers back from its peers.
  void Abandon();

 private:
  using BoundOperand = Plan::BoundOperand;
  using Action = Plan::Action;
  using Kind = WaitReason::Kind;
  // How a sum gets to a peer.
  enum class Delivery : uint8_t { kSlot, kReply, kFromOutput };

  bool AllocateScratch();
  bool OpenLinks();
  bool Perform(const Action& action);
  bool Reduce(const Action& action, size_t bytes);
  bool RunKernel(const Action& action, size_t bytes);
  bool ReserveDestinations(const Action& action, size_t bytes);
  const Message* PeekMatching(const Action& action, const BoundOperand& peer, size_t bytes);
  bool SendsFromOutput(const Action& action, const Link& link, size_t bytes) const {
    return link.MovesDirectly(bytes) && action.only_writer &&
           (bound_->plan->zero_copy_in_place || !bound_->in_place);
  }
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
  const BoundCall* bound_ = nullptr;
  const Action* action_ = nullptr;
  uint64_t pass_offset_ = 0;  // The tile of the actions that do not lag.
  uint64_t lag_bytes_ = 0;    // Of a lag of one. With a single tile, lags change nothing.
  uint64_t tile_offset_ = 0;  // The tile of the current action.
  size_t sources_ready_ = 0;
  Signature signature_;

  std::vector<const Message*> messages_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<Delivery> deliveries_;
  device::DeviceBuffer scratch_;
};

}  // namespace hcclx::executor
