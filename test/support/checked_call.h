// One rank's part in one call of an operator: its buffers, the call, and the check of every byte.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "test/support/job.h"
#include "test/support/reference.h"

namespace hcclx::test {

enum class Operator : uint8_t {
  kAllReduce,
  kReduceScatter,
  kReduceScatterV,
  kReduce,
  kBroadcast,
  kAllGather,
  kAllGatherV,
  kScatter,
  kAlltoAll,
  kAlltoAllV,
  kAlltoAllVC,
  kBarrier,
  kSendRecv,         // The root sends to each other rank in turn.
  kGroupedSendRecv,  // Between all pairs.
  kBatchSendRecv,    // Likewise, and from each rank to itself.
};
inline constexpr int kOperators = 15;

inline constexpr uint64_t kEveryRank = ~uint64_t{0};
inline constexpr uint64_t kOddRanks = 0xaaaaaaaaaaaaaaaa;

// The same on every rank.
struct Call {
  Operator what = Operator::kAllReduce;
  uint64_t count = 1001;  // Per block. Where blocks differ, the most.
  HcclDataType type = HCCL_DATA_TYPE_INT32;
  HcclReduceOp op = HCCL_REDUCE_SUM;
  uint32_t root = 0;
  uint64_t seed = 0;
  // A bit per rank. Operators that cannot work in place ignore the first.
  uint64_t in_place = 0;
  uint64_t on_heap = 0;
  bool overlaps = false;  // The receive buffer starts one element into the send buffer.

  std::string ToString() const;
};

class CheckedCall {
 public:
  // Allocates on the current device.
  CheckedCall(const Call& call, HcclComm comm);

  HcclResult Enqueue(aclrtStream stream);

  // The results are right, and the input, the gaps and the guards around the buffers are unchanged.
  testing::AssertionResult Verify() const;

 private:
  static constexpr uint32_t kAllRanks = UINT32_MAX;

  // Elements of our receive buffer, and where in whose send buffer they come from.
  struct Piece {
    uint64_t to;
    uint64_t count;
    uint32_t source;
    uint64_t from;
  };

  struct Blocks {
    std::vector<uint64_t> counts;
    std::vector<uint64_t> offsets;
    uint64_t end = 0;
  };

  uint64_t CountOf(uint32_t from, uint32_t to) const;
  Blocks BlocksOf(uint32_t rank, bool sends) const;
  void Describe();
  void Allocate();
  // The memory itself, or a copy if the host cannot address it.
  std::shared_ptr<std::byte> OnHost() const;
  Bytes PatternOf(uint32_t source) const;
  std::byte* At(uint64_t element) const { return memory_.get() + element * BytesPer(call_.type); }
  HcclResult EnqueuePairs(aclrtStream stream);

  Call call_;
  HcclComm comm_;
  uint32_t rank_ = 0;
  uint32_t size_ = 0;
  std::vector<Piece> pieces_;
  // In elements. Both buffers lie in one allocation.
  uint64_t send_count_ = 0;
  uint64_t receive_count_ = 0;
  uint64_t send_at_ = 0;
  uint64_t receive_at_ = 0;
  uint64_t end_ = 0;
  std::shared_ptr<std::byte> memory_;
};

// Queues all the calls, waits once, and verifies each.
void RunAndVerify(const std::vector<Call>& calls, HcclComm comm, aclrtStream stream);
inline void RunAndVerify(const std::vector<Call>& calls, const Rank& rank) {
  RunAndVerify(calls, rank.comm, rank.stream);
}

}  // namespace hcclx::test
