// The operators behind the Hccl and Hcom calls, which check their arguments with HCCL's codes.
#pragma once

#include "hcomm/api/comm_call.h"
#include "hcomm/api/no_effect/chip_types.h"
#include "hcomm/fault/oom_injection.h"
#include "hcomm/types/data_type.h"

namespace hcclx::api {

inline constexpr uint64_t kLargestCount = 0x7FFFFFFFF;

// Where a call goes. Both are good until the thread's next call.
struct Target {
  Communicator* comm = nullptr;
  device::Stream* stream = nullptr;

  absl::Status Resolve(HcclComm comm_handle, aclrtStream stream_handle) {
    comm = comm::Communicators::Peek(comm_handle);
    if (comm == nullptr) [[unlikely]] {
      return comm::UnknownComm(comm_handle);
    }
    stream = context::PeekStream(stream_handle);
    if (stream == nullptr) [[unlikely]] {
      if (stream_handle == nullptr) {
        return Error(HCCL_E_PTR, "stream is null; operators have no default stream");
      }
      return Error(HCCL_E_PARA, "stream is not a stream of this process, or has been destroyed");
    }
    return absl::OkStatus();
  }

  absl::Status CheckRank(const char* role, uint32_t rank) const {
    if (rank < comm->size()) return absl::OkStatus();
    return Error(HCCL_E_PARA, role, " is ", rank, ", but the ranks are 0 to ", comm->size() - 1);
  }

  absl::Status CheckMovable(HcclDataType type) const {
    if (SizeOf(type) == 0 || type == HCCL_DATA_TYPE_INT128) [[unlikely]] {
      return Error(HCCL_E_NOT_SUPPORT, "data type ", NameOf(type), " is not supported");
    }
    if (!ChipMoves(comm->config().emulate, type)) [[unlikely]] {
      return Error(HCCL_E_NOT_SUPPORT, "the chip that HCCLX_EMULATE names has no ", NameOf(type));
    }
    return absl::OkStatus();
  }
};

inline absl::Status CheckCount(uint64_t count) {
  if (count <= kLargestCount) return absl::OkStatus();
  return Error(HCCL_E_PARA, "a count of ", count, " is above the limit of ", kLargestCount);
}

// For operators whose blocks are all of one size.
template <Operation kOperation>
absl::Status EvenCollective(CollectiveArguments call, HcclComm comm, aclrtStream stream);
// AllGatherV and ReduceScatterV: one buffer has every rank's block, and the other this rank's.
absl::Status UnevenCollective(Operation operation, CollectiveArguments call, const void* counts,
                              const void* displacements, HcclComm comm, aclrtStream stream);
absl::Status AllToAll(const void* sendBuf, uint64_t sendCount, HcclDataType sendType,
                      const void* recvBuf, uint64_t recvCount, HcclDataType recvType, HcclComm comm,
                      aclrtStream stream);
absl::Status AllToAllV(const void* sendBuf, const void* sendCounts, const void* sdispls,
                       HcclDataType sendType, const void* recvBuf, const void* recvCounts,
                       const void* rdispls, HcclDataType recvType, HcclComm comm,
                       aclrtStream stream);
absl::Status AllToAllVC(const void* sendBuf, const void* sendCountMatrix, HcclDataType sendType,
                        const void* recvBuf, HcclDataType recvType, HcclComm comm,
                        aclrtStream stream);
absl::Status SendOrReceive(const HcclSendRecvItem& item, uint32_t tag, HcclComm comm,
                           aclrtStream stream);

}  // namespace hcclx::api
