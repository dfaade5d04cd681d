// One operator call of one rank.
#pragma once

#include <cstdint>
#include <string>

#include "transport/link.h"

namespace hcclx {

// The values of Signature::operation.
enum class Operation : uint8_t {
  kAllReduce,
  kReduceScatter,
  kAllGather,
  kBroadcast,
  kReduce,
  kScatter,
  kAllToAll,
  kReduceScatterV,  // For these two, `count` is the sum of the counts and `root` a hash of them.
  kAllGatherV,
  kAllToAllV,  // And VC. A message has its own pair's count, and the call has none.
  kBarrier,
  kMessage,  // A send or a receive. `root` is the tag, and `sequence` is zero.
};

// Each lane has links of its own. Calls in different lanes end in any order.
enum class Lane : uint8_t { kCollective, kBarrier, kMessage };

// Collectives and barriers share one sequence, which starts at 1. Fields that an operation lacks
// are zero; `algorithm` is an Algorithm.
struct Call {
  Signature signature;
  // For kMessage alone.
  uint32_t peer = 0;
  bool receives = false;
  uint32_t label = 0;  // A hash of the program's own name for the call; zero for none.

  Operation operation() const { return static_cast<Operation>(signature.operation); }
  Lane lane() const {
    if (operation() == Operation::kMessage) return Lane::kMessage;
    return operation() == Operation::kBarrier ? Lane::kBarrier : Lane::kCollective;
  }
  bool skipped() const {
    const Signature bare = {.sequence = signature.sequence,
                            .digest = signature.digest,
                            .operation = signature.operation};
    return operation() < Operation::kAllToAllV && signature == bare;
  }
  bool rooted() const {
    return operation() >= Operation::kBroadcast && operation() <= Operation::kScatter;
  }
  // No rank can finish it before every rank has made it.
  bool needs_everyone() const {
    return lane() != Lane::kMessage && !rooted() && !varies() && !skipped() &&
           operation() != Operation::kAllToAllV;
  }
  bool varies() const {
    return operation() == Operation::kReduceScatterV || operation() == Operation::kAllGatherV;
  }
};

// A call that waits on its stream, with its communicator and this rank's number there.
struct QueuedCall {
  uint64_t communicator;
  uint32_t rank;
  Call call;
};

// Calls carry a label as a 24-bit hash. The process remembers the text of the first few thousand.
uint32_t HashLabel(const std::string& text);
std::string LabelText(uint32_t label);

// What HcclxSetCallLabel chose.
inline uint32_t& ThisThreadsLabel() {
  [[gnu::tls_model("initial-exec")]] static thread_local uint32_t label = 0;
  return label;
}

const char* NameOf(Operation operation);

// Such as "allreduce 12 (1000 fp32, sum)".
std::string Describe(const Call& call);

}  // namespace hcclx
