#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "hccl/hcclx.h"
#include "test/mixer/buffer.h"
#include "test/mixer/scenario.h"

namespace hcclx::test::mixer {

// One rank's buffers for one call, and what the call must leave in them.
class Operands {
 public:
  Operands(const Scenario& scenario, const Call& call, uint32_t job_rank);

  const Call& call() const { return call_; }
  HcclResult Issue(HcclComm comm, aclrtStream stream) const;
  HcclSendRecvItem BatchItem() const;

  // These describe what is wrong, or give an empty string.

  // A failed call may have written anything to its output, but nothing elsewhere.
  std::string Check(bool succeeded);
  std::string FindDifference() const;

  void Refill();

 private:
  static constexpr uint32_t kAllRanks = UINT32_MAX;

  // In elements. Its data is what `source`, or the reduction of all ranks, has for `destination`.
  struct Block {
    uint64_t offset;
    uint64_t count;
    uint32_t source;
    uint32_t destination;
  };

  void ListBlocks();
  void PlaceBlocks(std::vector<Block>& blocks, bool displaced, uint64_t seed) const;
  Bytes Pattern(uint32_t source) const;
  void Write(const Block& block, const Bytes& pattern, std::byte* buffer) const;
  // Whether that rank's program has the call that this one needs.
  bool Agrees(uint32_t source) const;
  bool AsMatrix() const { return call_.op == Op::kAllToAllV && call_.seed % 2 == 0; }

  const Scenario& scenario_;
  const Call& call_;
  const uint32_t rank_;
  const uint32_t size_;
  const size_t width_;
  const uint64_t seed_;
  std::vector<Block> inputs_;
  std::vector<Block> outputs_;
  // One buffer, if the call is in place.
  std::shared_ptr<Buffer> input_;
  std::shared_ptr<Buffer> output_;
  size_t input_at_ = 0;
  size_t output_at_ = 0;
};

}  // namespace hcclx::test::mixer
