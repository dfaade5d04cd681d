#include <numeric>

#include "base/hash.h"
#include "hccl/hccl.h"
#include "hcomm/api/operators.h"

namespace hcclx::api {
namespace {

using enum Operation;

constexpr uint64_t kLargestDisplacement = uint64_t{1} << 56;

absl::Status ChooseKernel(const Target& target, CollectiveArguments& call) {
  call.kernel = device::FindReduceKernel(call.type, call.op);
  if (call.kernel == nullptr || !ChipReduces(target.comm->config().emulate, call)) [[unlikely]] {
    return Error(HCCL_E_NOT_SUPPORT, "reduction ", NameOf(call.op), " of data type ",
                 NameOf(call.type), " is not supported",
                 call.kernel == nullptr ? "" : " by the chip that HCCLX_EMULATE names");
  }
  const auto addresses =
      reinterpret_cast<uintptr_t>(call.send) | reinterpret_cast<uintptr_t>(call.receive);
  if ((addresses & (SizeOf(call.type) - 1)) != 0) [[unlikely]] {
    return Error(HCCL_E_PARA, "the buffers of a reduction of ", NameOf(call.type),
                 " must be aligned to ", SizeOf(call.type), " bytes");
  }
  return absl::OkStatus();
}

[[gnu::noinline]] absl::Status Skip(HcclComm comm, Operation operation) {
  if (Communicator* communicator = comm::Communicators::Peek(comm))
    communicator->Skip(operation, CallBatch::Current());
  return absl::OkStatus();
}

absl::Status Submit(const Target& target, Operation operation, CollectiveArguments& call,
                    std::unique_ptr<comm::CallBuffers> call_buffers) {
  call.operation = operation;
  call.label = ThisThreadsLabel();
  HCCLX_RETURN_IF_ERROR(TraitsOf(operation).Has(kReduces) ? ChooseKernel(target, call)
                                                          : target.CheckMovable(call.type));
  HCCLX_RETURN_IF_ERROR(
      device::CheckBuffer(operation == kBroadcast ? "buf" : "sendBuf", call.send, call.send_bytes));
  HCCLX_RETURN_IF_ERROR(device::CheckBuffer("recvBuf", call.receive, call.receive_bytes));
  HCCLX_RETURN_IF_ERROR(fault::CheckInjectedOom(fault::OomHook::kHccl));
  return target.comm->Issue(call, call_buffers, *target.stream, CallBatch::Current());
}

// One buffer's blocks, in elements. Without displacements they are packed in rank order.
struct Blocks {
  const void* buffer;
  const char* buffer_name;
  const uint64_t* counts;
  const uint64_t* displacements = nullptr;
  size_t counts_stride = 1;
};

absl::StatusOr<std::vector<executor::Layout::Extent>> ExtentsOf(const Target& target,
                                                                const Blocks& blocks,
                                                                HcclDataType type) {
  HCCLX_RETURN_IF_ERROR(target.CheckMovable(type));
  std::vector<executor::Layout::Extent> extents;
  uint64_t packed = 0;
  for (uint32_t rank = 0; rank < target.comm->size(); ++rank) {
    const uint64_t count = blocks.counts[rank * blocks.counts_stride];
    const uint64_t start = blocks.displacements == nullptr ? packed : blocks.displacements[rank];
    HCCLX_RETURN_IF_ERROR(CheckCount(count));
    if (count > 0 && start > kLargestDisplacement) {
      return Error(HCCL_E_PARA, "rank ", rank, "'s displacement of ", start, " is past any buffer");
    }
    if (count > 0 && blocks.buffer == nullptr) {
      return Error(HCCL_E_PTR, blocks.buffer_name, " is null");
    }
    extents.push_back({count == 0 ? 0 : start * SizeOf(type), count * SizeOf(type)});
    packed += count;
  }
  return extents;
}

uint64_t EndOf(std::span<const executor::Layout::Extent> extents) {
  uint64_t end = 0;
  for (const auto [offset, bytes] : extents) end = std::max(end, offset + bytes);
  return end;
}

absl::Status CheckSameType(HcclDataType sent, HcclDataType received) {
  if (sent == received) return absl::OkStatus();
  return Error(HCCL_E_PARA, "sendType is ", NameOf(sent), " and recvType ", NameOf(received),
               "; they must be equal");
}

absl::Status UnevenAllToAll(const Target& target, const Blocks& sent, const Blocks& received,
                            HcclDataType type) {
  if (sent.buffer != nullptr && sent.buffer == received.buffer) {
    return Error(HCCL_E_PARA, "sendBuf and recvBuf are the same; all-to-all needs two buffers");
  }
  auto call_buffers = std::make_unique<comm::CallBuffers>();
  HCCLX_ASSIGN_OR_RETURN(call_buffers->input, ExtentsOf(target, sent, type));
  HCCLX_ASSIGN_OR_RETURN(call_buffers->output, ExtentsOf(target, received, type));
  const uint32_t rank = target.comm->rank();
  if (call_buffers->input[rank].bytes != call_buffers->output[rank].bytes) {
    return Error(HCCL_E_PARA, "rank ", rank, " sends itself ", sent.counts[rank],
                 " elements but receives ", received.counts[rank]);
  }
  CollectiveArguments call = {.send = sent.buffer,
                              .receive = received.buffer,
                              .type = type,
                              .send_bytes = EndOf(call_buffers->input),
                              .receive_bytes = EndOf(call_buffers->output)};
  return Submit(target, kAllToAllV, call, std::move(call_buffers));
}

}  // namespace

template <Operation kOperation>
[[gnu::flatten]] absl::Status EvenCollective(CollectiveArguments call, HcclComm comm,
                                             aclrtStream stream) {
  if (call.count == 0) [[unlikely]] {
    return Skip(comm, kOperation);
  }
  constexpr OperationTraits kTraits = TraitsOf(kOperation);
  Target target;
  HCCLX_RETURN_IF_ERROR(target.Resolve(comm, stream));
  const bool sends = kOperation != kScatter || call.root == target.comm->rank();
  if (call.receive == nullptr || (sends && call.send == nullptr)) [[unlikely]] {
    const char* buffer = call.receive == nullptr ? "recvBuf" : "sendBuf";
    return Error(HCCL_E_PTR, kOperation == kBroadcast ? "buf" : buffer, " is null");
  }
  HCCLX_RETURN_IF_ERROR(CheckCount(call.count));
  HCCLX_RETURN_IF_ERROR(target.CheckRank("root", call.root));
  if (kOperation == kAllToAll && call.send == call.receive) {
    return Error(HCCL_E_PARA, "sendBuf and recvBuf are the same; all-to-all needs two buffers");
  }
  const uint64_t block = call.count * SizeOf(call.type);
  const uint64_t all = block * target.comm->size();
  if (sends) call.send_bytes = kTraits.Has(kInputBlocks) ? all : block;
  if (kOperation != kReduce || call.root == target.comm->rank())
    call.receive_bytes = kTraits.Has(kOutputBlocks) ? all : block;
  return Submit(target, kOperation, call, nullptr);
}

template absl::Status EvenCollective<kAllReduce>(CollectiveArguments, HcclComm, aclrtStream);
template absl::Status EvenCollective<kReduceScatter>(CollectiveArguments, HcclComm, aclrtStream);
template absl::Status EvenCollective<kAllGather>(CollectiveArguments, HcclComm, aclrtStream);
template absl::Status EvenCollective<kBroadcast>(CollectiveArguments, HcclComm, aclrtStream);
template absl::Status EvenCollective<kReduce>(CollectiveArguments, HcclComm, aclrtStream);

absl::Status UnevenCollective(Operation operation, CollectiveArguments call, const void* counts,
                              const void* displacements, HcclComm comm, aclrtStream stream) {
  Target target;
  HCCLX_RETURN_IF_ERROR(target.Resolve(comm, stream));
  HCCLX_REQUIRE(counts);
  HCCLX_REQUIRE(displacements);
  const bool gathers = operation == kAllGatherV;
  const std::span all(static_cast<const uint64_t*>(counts), target.comm->size());
  if (const uint64_t own = all[target.comm->rank()]; call.count != own) {
    return Error(HCCL_E_PARA, gathers ? "sendCount" : "recvCount", " is ", call.count,
                 ", but this rank's entry in the array of counts is ", own);
  }
  if (std::ranges::max(all) == 0) return Skip(comm, operation);
  if (call.count > 0 && (gathers ? call.send : call.receive) == nullptr) {
    return Error(HCCL_E_PTR, gathers ? "sendBuf" : "recvBuf", " is null");
  }
  const Blocks blocks = {gathers ? call.receive : call.send, gathers ? "recvBuf" : "sendBuf",
                         all.data(), static_cast<const uint64_t*>(displacements)};
  auto call_buffers = std::make_unique<comm::CallBuffers>();
  HCCLX_ASSIGN_OR_RETURN(call_buffers->input, ExtentsOf(target, blocks, call.type));
  call_buffers->output = call_buffers->input;
  for (executor::Layout::Extent& extent : gathers ? call_buffers->input : call_buffers->output)
    extent.offset = 0;
  const uint64_t own_bytes = call.count * SizeOf(call.type);
  call.send_bytes = gathers ? own_bytes : EndOf(call_buffers->input);
  call.receive_bytes = gathers ? EndOf(call_buffers->output) : own_bytes;
  call.count = std::accumulate(all.begin(), all.end(), uint64_t{0});
  const uint64_t hash = StableHash({static_cast<const char*>(counts), all.size_bytes()});
  call.root = static_cast<uint32_t>(hash ^ hash >> 32);
  return Submit(target, operation, call, std::move(call_buffers));
}

absl::Status AllToAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                      const void* recvBuf, uint64_t recvCount, HcclDataType recvType, HcclComm comm,
                      aclrtStream stream) {
  if (sendCount != recvCount) {
    return Error(HCCL_E_PARA, "sendCount is ", sendCount, " and recvCount ", recvCount,
                 "; both count the elements for one peer, and must be equal");
  }
  if (sendCount > 0) HCCLX_RETURN_IF_ERROR(CheckSameType(sendType, recvType));
  return EvenCollective<kAllToAll>({sendBuf, recvBuf, sendCount, sendType}, comm, stream);
}

absl::Status AllToAllV(const void* sendBuf, const void* sendCounts, const void* sdispls,
                       HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                       const void* rdispls, HcclDataType recvType, HcclComm comm,
                       aclrtStream stream) {
  Target target;
  HCCLX_RETURN_IF_ERROR(target.Resolve(comm, stream));
  HCCLX_REQUIRE(sendCounts);
  HCCLX_REQUIRE(sdispls);
  HCCLX_REQUIRE(recvCounts);
  HCCLX_REQUIRE(rdispls);
  HCCLX_RETURN_IF_ERROR(CheckSameType(sendType, recvType));
  const auto array = [](const void* values) { return static_cast<const uint64_t*>(values); };
  return UnevenAllToAll(target, {sendBuf, "sendBuf", array(sendCounts), array(sdispls)},
                        {recvBuf, "recvBuf", array(recvCounts), array(rdispls)}, sendType);
}

absl::Status AllToAllVC(const void* sendBuf, const void* sendCountMatrix, HcclDataType sendType,
                        const void* recvBuf, HcclDataType recvType, HcclComm comm,
                        aclrtStream stream) {
  Target target;
  HCCLX_RETURN_IF_ERROR(target.Resolve(comm, stream));
  HCCLX_REQUIRE(sendCountMatrix);
  HCCLX_RETURN_IF_ERROR(CheckSameType(sendType, recvType));
  const auto* matrix = static_cast<const uint64_t*>(sendCountMatrix);
  const size_t rank = target.comm->rank();
  const size_t size = target.comm->size();
  return UnevenAllToAll(target, {sendBuf, "sendBuf", matrix + rank * size},
                        {recvBuf, "recvBuf", matrix + rank, nullptr, size}, sendType);
}

extern "C" {

[[gnu::flatten]] HcclResult HcclAllReduce(void* sendBuf, void* recvBuf, uint64_t count,
                                          HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                                          aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return EvenCollective<kAllReduce>({sendBuf, recvBuf, count, dataType, op}, comm, stream);
  });
}

[[gnu::flatten]] HcclResult HcclReduceScatter(void* sendBuf, void* recvBuf, uint64_t recvCount,
                                              HcclDataType dataType, HcclReduceOp op, HcclComm comm,
                                              aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return EvenCollective<kReduceScatter>({sendBuf, recvBuf, recvCount, dataType, op}, comm,
                                          stream);
  });
}

[[gnu::flatten]] HcclResult HcclReduce(void* sendBuf, void* recvBuf, uint64_t count,
                                       HcclDataType dataType, HcclReduceOp op, uint32_t root,
                                       HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return EvenCollective<kReduce>({sendBuf, recvBuf, count, dataType, op, root}, comm, stream);
  });
}

[[gnu::flatten]] HcclResult HcclBroadcast(void* buf, uint64_t count, HcclDataType dataType,
                                          uint32_t root, HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return EvenCollective<kBroadcast>({buf, buf, count, dataType, {}, root}, comm, stream);
  });
}

[[gnu::flatten]] HcclResult HcclAllGather(void* sendBuf, void* recvBuf, uint64_t sendCount,
                                          HcclDataType dataType, HcclComm comm,
                                          aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return EvenCollective<kAllGather>({sendBuf, recvBuf, sendCount, dataType}, comm, stream);
  });
}

HcclResult HcclScatter(void* sendBuf, void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                       uint32_t root, HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return EvenCollective<kScatter>({sendBuf, recvBuf, recvCount, dataType, {}, root}, comm,
                                    stream);
  });
}

HcclResult HcclAlltoAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                        const void* recvBuf, uint64_t recvCount, HcclDataType recvType,
                        HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return AllToAll(sendBuf, sendCount, sendType, recvBuf, recvCount, recvType, comm, stream);
  });
}

HcclResult HcclAllGatherV(void* sendBuf, uint64_t sendCount, void* recvBuf, const void* recvCounts,
                          const void* recvDispls, HcclDataType dataType, HcclComm comm,
                          aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return UnevenCollective(kAllGatherV, {sendBuf, recvBuf, sendCount, dataType}, recvCounts,
                            recvDispls, comm, stream);
  });
}

HcclResult HcclReduceScatterV(void* sendBuf, const void* sendCounts, const void* sendDispls,
                              void* recvBuf, uint64_t recvCount, HcclDataType dataType,
                              HcclReduceOp op, HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return UnevenCollective(kReduceScatterV, {sendBuf, recvBuf, recvCount, dataType, op},
                            sendCounts, sendDispls, comm, stream);
  });
}

HcclResult HcclAlltoAllV(const void* sendBuf, const void* sendCounts, const void* sdispls,
                         HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                         const void* rdispls, HcclDataType recvType, HcclComm comm,
                         aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return AllToAllV(sendBuf, sendCounts, sdispls, sendType, recvBuf, recvCounts, rdispls, recvType,
                     comm, stream);
  });
}

HcclResult HcclAlltoAllVC(const void* sendBuf, const void* sendCountMatrix, HcclDataType sendType,
                          const void* recvBuf, HcclDataType recvType, HcclComm comm,
                          aclrtStream stream) {
  return HcclCall(__func__, [&] {
    return AllToAllVC(sendBuf, sendCountMatrix, sendType, recvBuf, recvType, comm, stream);
  });
}

HcclResult HcclBarrier(HcclComm comm, aclrtStream stream) {
  return HcclCall(__func__, [&]() -> absl::Status {
    Target target;
    HCCLX_RETURN_IF_ERROR(target.Resolve(comm, stream));
    CollectiveArguments call;
    return Submit(target, kBarrier, call, nullptr);
  });
}

}  // extern "C"
}  // namespace hcclx::api
