// Lays a call's buffers out in chunks.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "hcomm/executor/executor.h"
#include "hcomm/schedule/algorithms.h"
#include "hcomm/types/call.h"
#include "hcomm/types/data_type.h"

namespace hcclx::comm {

// A collective as the user asked for it, with its arguments checked.
struct CollectiveArguments {
  const void* send = nullptr;
  const void* receive = nullptr;
  uint64_t count = 0;  // This and the root are as in the signature.
  HcclDataType type = HCCL_DATA_TYPE_INT8;
  HcclReduceOp op = HCCL_REDUCE_SUM;
  uint32_t root = 0;
  Operation operation = Operation::kBarrier;
  device::ReduceKernel kernel = nullptr;
  uint32_t label = 0;
  // How much of each buffer this rank uses.
  uint64_t send_bytes = 0;
  uint64_t receive_bytes = 0;
};

inline transport::Signature SignatureOf(const CollectiveArguments& arguments, Algorithm algorithm) {
  return {.count = arguments.count,
          .root = arguments.root,
          .operation = static_cast<uint8_t>(arguments.operation),
          .type = static_cast<uint8_t>(arguments.type),
          .reduction = static_cast<uint8_t>(arguments.op),
          .algorithm = static_cast<uint8_t>(algorithm)};
}

// What a few calls need beyond their task's fixed size.
struct CallBuffers {
  // For the V forms, one extent per rank. A buffer that holds one block has it at offset 0.
  std::vector<executor::Layout::Extent> input;
  std::vector<executor::Layout::Extent> output;

  // An input that overlaps the output, other than in place, is copied when the call starts.
  const std::byte* original = nullptr;
  std::vector<executor::Layout::Extent> pieces;  // Of the original; the copy has them side by side.
  std::vector<std::byte> copy;

  // False if the device has failed.
  bool CopyInput(executor::TileIo& io);
};

// The plan chosen for a call.
struct SelectedPlan {
  executor::Plan* plan;
  uint32_t rank;
  Algorithm algorithm;
};

// The executor writes through the output alone.
inline std::byte* Writable(const void* buffer) {
  return static_cast<std::byte*>(const_cast<void*>(buffer));
}

// All of the call but its sequence number. Creates `call_buffers` if the input must be copied.
executor::BoundCall LayOutChunks(const CollectiveArguments& arguments, const SelectedPlan& selected,
                                 std::unique_ptr<CallBuffers>& call_buffers);

// The same. The smallest calls are one chunk, in place or clear of their output, and stay inline.
inline executor::BoundCall LayOut(const CollectiveArguments& arguments,
                                  const SelectedPlan& selected,
                                  std::unique_ptr<CallBuffers>& call_buffers) {
  const auto shift = static_cast<uint8_t>(std::countr_zero(SizeOf(arguments.type)));
  const uint64_t bytes = arguments.count << shift;
  const auto send = reinterpret_cast<uintptr_t>(arguments.send);
  const auto receive = reinterpret_cast<uintptr_t>(arguments.receive);
  const uint64_t distance = std::max(send, receive) - std::min(send, receive);
  const bool whole =
      arguments.operation == Operation::kAllReduce || arguments.operation == Operation::kBroadcast;
  if (!whole || selected.plan->chunks > 1 || (distance > 0 && distance < bytes)) {
    return LayOutChunks(arguments, selected, call_buffers);
  }
  return {.plan = selected.plan,
          .input = {Writable(arguments.send), 0, bytes, bytes},
          .output = {Writable(arguments.receive), 0, bytes, bytes},
          .longest_chunk = bytes,
          .kernel = arguments.kernel,
          .signature = SignatureOf(arguments, selected.algorithm),
          .element_shift = shift,
          .in_place = distance == 0,
          .stores = StorePolicyFor(bytes)};
}

}  // namespace hcclx::comm
