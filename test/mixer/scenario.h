// What one seed stands for: a job, the calls of each rank, and at most one fault.
#pragma once

#include <cstdint>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "hccl/hccl_types.h"

namespace hcclx::test::mixer {

inline constexpr uint32_t kMostRanks = 8;
inline constexpr uint32_t kMostComms = 3;

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

enum class Op : uint8_t {
  kAllReduce,
  kReduce,
  kReduceScatter,
  kReduceScatterV,
  kBroadcast,
  kScatter,
  kAllGather,
  kAllGatherV,
  kAllToAll,
  kAllToAllV,
  kBarrier,
  kSend,
  kReceive,
};

// The arguments that ranks must agree on. Ranks here are those of the communicator.
struct Arguments {
  Op op = Op::kBarrier;
  HcclDataType type = HCCL_DATA_TYPE_INT8;
  HcclReduceOp reduction = HCCL_REDUCE_SUM;
  uint32_t root = 0;
  uint64_t count = 0;
  // Of a V operator: by rank, or for all-to-all at [sender * size + receiver].
  std::vector<uint64_t> counts;

  bool operator==(const Arguments&) const = default;
  bool reduces() const { return op <= Op::kReduceScatterV; }
  bool rooted() const { return op == Op::kReduce || op == Op::kBroadcast || op == Op::kScatter; }
  bool message() const { return op >= Op::kSend; }
};

struct Call : Arguments {
  uint32_t comm = 0;
  uint32_t peer = 0;
  uint32_t tag = 0;
  uint64_t batch = 0;  // Neighbours that share one, other than 0, make one HcclBatchSendRecv.
  uint64_t seed = 0;   // For what a rank chooses alone: memory, offsets, stream.
  bool device_memory = false;  // Every rank's buffers are aclrtMalloc's.
  // Counts the rank's collectives on the communicator, or its like messages with this peer and tag.
  uint64_t number = 0;
};

// A rank makes these calls, and then waits for all of them.
using Round = std::vector<Call>;

enum class Fault : uint8_t {
  kNone,
  kKill,
  kShortStop,  // Ends well before the heartbeat timeout.
  kLongStop,   // Ends once the other ranks have done all that they can.
  kCount,
  kZeroCount,
  kType,
  kReduction,
  kRoot,
  kOperation,
  kMissingCall,
  kExtraCall,
};

struct Scenario {
  uint64_t seed = 0;
  uint32_t servers = 1;
  uint32_t streams = 1;
  std::map<std::string, std::string> variables;
  std::vector<std::vector<uint32_t>> comms;  // The job's ranks in each. The first has them all.
  std::vector<std::vector<Round>> programs;  // By rank of the job.

  Fault fault = Fault::kNone;
  uint32_t culprit = 0;  // A rank of the job.
  uint32_t fault_round = 0;
  uint32_t fault_comm = 0;
  // The ranks of the job, as bits, that a mismatch sets against the culprit one to one.
  uint32_t tied = 0;
  uint64_t signal_after_us = 0;  // Of CPU time, from the culprit's first call of the round.
  uint64_t short_stop_ms = 0;

  uint32_t ranks() const { return programs.size(); }
  bool signals() const { return fault >= Fault::kKill && fault <= Fault::kLongStop; }
  bool mismatches() const { return fault >= Fault::kCount; }
  // These can leave ranks waiting for each other, across communicators too, until a timeout.
  bool may_deadlock() const { return fault >= Fault::kMissingCall; }
  // The communicator's size if the rank is not in it.
  uint32_t RankIn(uint32_t comm, uint32_t job_rank) const;
};

Scenario MakeScenario(uint64_t seed);

const char* NameOf(Fault fault);
std::string Describe(const Call& call);
std::string Describe(const Scenario& scenario);

}  // namespace hcclx::test::mixer
