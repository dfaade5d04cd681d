// A schedule bound to links and laid out for the executor's inner loop.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "hcomm/schedule/schedule.h"
#include "transport/link.h"

namespace hcclx::executor {

using schedule::Space;

struct Plan {
  static constexpr uint32_t kNoReply = ~uint32_t{0};

  struct BoundOperand {
    Space space;
    uint32_t index;
    transport::Link* link;  // Set for a peer.
    // For a destination that is also a source: which one.
    uint32_t reply_source = kNoReply;
    bool answered = false;  // Set on that source.
    bool per_tile = false;  // Scratch that outlasts a pass, so each tile in flight has its own.
    bool may_arrive_in_output = false;  // One term of a sum that does not read the output.
  };

  enum class Kind : uint8_t { kSend, kReceive, kCopy, kReduce };

  struct Action {
    Kind kind;
    bool invites_reply;
    bool reads_input;  // Otherwise the output's layout gives the length.
    bool last_use;     // Nothing reads its result again, so that may bypass the cache.
    bool sends;        // A destination is a peer.
    bool only_writer;  // Of its chunk of the output, which it may so fill early, or lend to a peer.
    uint8_t lag;
    uint32_t chunk;
    std::vector<BoundOperand> sources;
    std::vector<BoundOperand> destinations;
  };

  Plan(const schedule::Schedule& schedule,
       const std::function<transport::Link*(uint32_t peer)>& link_to, size_t slot_bytes);

  std::vector<Action> actions;
  std::vector<BoundOperand> peers;
  std::vector<transport::Link*> polled_links;  // While the rank waits.
  uint32_t chunks;
  uint32_t scratch_slots;
  uint8_t lag;  // Of the last action.
  size_t most_operands = 0;
  size_t tile_bytes;
  bool zero_copy_in_place;
  bool receives = false;
  bool open = false;  // All its links are connected.
};

}  // namespace hcclx::executor
