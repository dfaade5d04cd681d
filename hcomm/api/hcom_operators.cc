// Each Hcom operator is the Hccl one on the group's communicator.
#include "hccl/hcclx.h"
#include "hccl/hcom.h"
#include "hcomm/api/operators.h"
#include "hcomm/graph/hcom_world.h"

namespace hcclx::api {
namespace {

using enum Operation;

// Every operator takes the communicator and the stream last.
template <typename Operator, typename... Args>
HcclResult OnGroup(const char* function, const char* group, aclrtStream stream, Operator run,
                   Args... args) {
  return HcclCall(function, [&]() -> absl::Status {
    HCCLX_ASSIGN_OR_RETURN(HcclComm comm, graph::HcomWorld::Get().CommOf(group));
    return run(args..., comm, stream);
  });
}

}  // namespace

extern "C" {

HcclResult HcomAllReduce(const char* /*tag*/, void* input, void* output, uint64_t count,
                         HcclDataType dataType, HcclReduceOp op, const char* group,
                         aclrtStream stream) {
  return OnGroup(__func__, group, stream, EvenCollective<kAllReduce>,
                 CollectiveArguments{input, output, count, dataType, op});
}

HcclResult HcomReduceScatter(const char* /*tag*/, void* input, void* output, uint64_t outputCount,
                             HcclDataType dataType, HcclReduceOp op, const char* group,
                             aclrtStream stream) {
  return OnGroup(__func__, group, stream, EvenCollective<kReduceScatter>,
                 CollectiveArguments{input, output, outputCount, dataType, op});
}

HcclResult HcomReduce(const char* /*tag*/, void* input, void* output, uint64_t count,
                      HcclDataType dataType, HcclReduceOp op, uint32_t root, const char* group,
                      aclrtStream stream) {
  return OnGroup(__func__, group, stream, EvenCollective<kReduce>,
                 CollectiveArguments{input, output, count, dataType, op, root});
}

HcclResult HcomAllGather(const char* /*tag*/, void* input, void* output, uint64_t inputCount,
                         HcclDataType dataType, const char* group, aclrtStream stream) {
  return OnGroup(__func__, group, stream, EvenCollective<kAllGather>,
                 CollectiveArguments{input, output, inputCount, dataType});
}

HcclResult HcomBroadcast(const char* /*tag*/, void* buffer, uint64_t count, HcclDataType dataType,
                         uint32_t root, const char* group, aclrtStream stream) {
  return OnGroup(__func__, group, stream, EvenCollective<kBroadcast>,
                 CollectiveArguments{buffer, buffer, count, dataType, {}, root});
}

HcclResult HcomAllGatherV(const char* /*tag*/, const void* input, uint64_t inputCount, void* output,
                          const void* outputCounts, const void* outputDispls, HcclDataType dataType,
                          const char* group, aclrtStream stream) {
  return OnGroup(__func__, group, stream, UnevenCollective, kAllGatherV,
                 CollectiveArguments{input, output, inputCount, dataType}, outputCounts,
                 outputDispls);
}

HcclResult HcomReduceScatterV(const char* /*tag*/, void* input, const void* inputCounts,
                              const void* inputDispls, void* output, uint64_t outputCount,
                              HcclDataType dataType, HcclReduceOp op, const char* group,
                              aclrtStream stream) {
  return OnGroup(__func__, group, stream, UnevenCollective, kReduceScatterV,
                 CollectiveArguments{input, output, outputCount, dataType, op}, inputCounts,
                 inputDispls);
}

HcclResult HcomAllToAll(const void* input, uint64_t sendCount, HcclDataType sendType,
                        const void* output, uint64_t recvCount, HcclDataType recvType,
                        const char* group, aclrtStream stream, const char* /*tag*/) {
  return OnGroup(__func__, group, stream, AllToAll, input, sendCount, sendType, output, recvCount,
                 recvType);
}

HcclResult HcomAlltoAllV(const void* input, const void* sendCounts, const void* sendDispls,
                         HcclDataType sendType, const void* output, const void* recvCounts,
                         const void* recvDispls, HcclDataType recvType, const char* group,
                         aclrtStream stream, const char* /*tag*/) {
  return OnGroup(__func__, group, stream, AllToAllV, input, sendCounts, sendDispls, sendType,
                 output, recvCounts, recvDispls, recvType);
}

HcclResult HcomAlltoAllVC(const void* input, const void* sendCountMatrix, HcclDataType sendType,
                          const void* output, HcclDataType recvType, const char* group,
                          aclrtStream stream, const char* /*tag*/) {
  return OnGroup(__func__, group, stream, AllToAllVC, input, sendCountMatrix, sendType, output,
                 recvType);
}

HcclResult HcomSend(const char* /*tag*/, void* buffer, uint64_t count, HcclDataType dataType,
                    uint32_t destRank, uint32_t srTag, const char* group, aclrtStream stream) {
  return OnGroup(__func__, group, stream, SendOrReceive,
                 HcclSendRecvItem{HCCL_SEND, buffer, count, dataType, destRank}, srTag);
}

HcclResult HcomReceive(const char* /*tag*/, void* buffer, uint64_t count, HcclDataType dataType,
                       uint32_t srcRank, uint32_t srTag, const char* group, aclrtStream stream) {
  return OnGroup(__func__, group, stream, SendOrReceive,
                 HcclSendRecvItem{HCCL_RECV, buffer, count, dataType, srcRank}, srTag);
}

}  // extern "C"
}  // namespace hcclx::api
