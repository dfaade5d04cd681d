// Programs compiled against HCCL's own headers load this library, so these can never change.
#include <cstddef>

#include "hccl/hccl.h"

namespace hcclx {
namespace {

// True if the enumerators have four bytes and count up from `first`.
template <typename... Enum>
constexpr bool CountFrom(int first, Enum... values) {
  return ((sizeof(Enum) == 4 && static_cast<int>(values) == first++) && ...);
}

static_assert(CountFrom(0, HCCL_SUCCESS, HCCL_E_PARA, HCCL_E_PTR, HCCL_E_MEMORY, HCCL_E_INTERNAL,
                        HCCL_E_NOT_SUPPORT, HCCL_E_NOT_FOUND, HCCL_E_UNAVAIL, HCCL_E_SYSCALL,
                        HCCL_E_TIMEOUT, HCCL_E_OPEN_FILE_FAILURE, HCCL_E_TCP_CONNECT,
                        HCCL_E_ROCE_CONNECT, HCCL_E_TCP_TRANSFER, HCCL_E_ROCE_TRANSFER,
                        HCCL_E_RUNTIME, HCCL_E_DRV, HCCL_E_PROFILING, HCCL_E_CCE, HCCL_E_NETWORK,
                        HCCL_E_AGAIN, HCCL_E_REMOTE, HCCL_E_SUSPENDING, HCCL_E_OPRETRY_FAIL,
                        HCCL_E_OOM));
static_assert(CountFrom(1041, HCCL_E_IN_STATUS, HCCL_E_RESERVED));
static_assert(CountFrom(0, HCCL_DATA_TYPE_INT8, HCCL_DATA_TYPE_INT16, HCCL_DATA_TYPE_INT32,
                        HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_INT64,
                        HCCL_DATA_TYPE_UINT64, HCCL_DATA_TYPE_UINT8, HCCL_DATA_TYPE_UINT16,
                        HCCL_DATA_TYPE_UINT32, HCCL_DATA_TYPE_FP64, HCCL_DATA_TYPE_BFP16,
                        HCCL_DATA_TYPE_INT128));
static_assert(CountFrom(14, HCCL_DATA_TYPE_HIF8, HCCL_DATA_TYPE_FP8E4M3, HCCL_DATA_TYPE_FP8E5M2,
                        HCCL_DATA_TYPE_FP8E8M0));
static_assert(CountFrom(0, HCCL_REDUCE_SUM, HCCL_REDUCE_PROD, HCCL_REDUCE_MAX, HCCL_REDUCE_MIN));
static_assert(HCCL_DATA_TYPE_RESERVED == 255 && HCCL_REDUCE_RESERVED == 255);
static_assert(CountFrom(0, HCCL_SEND, HCCL_RECV, HCCL_SEND_RECV_RESERVED));
static_assert(CountFrom(0, HCCL_DETERMINISTIC, HCCL_CONFIG_RESERVED));
static_assert(CountFrom(0, HCCL_COMM_CONFIG_BUFFER_SIZE, HCCL_COMM_CONFIG_DETERMINISTIC,
                        HCCL_COMM_CONFIG_COMM_NAME, HCCL_COMM_CONFIG_OP_EXPANSION_MODE,
                        HCCL_COMM_CONFIG_SUPPORT_INIT_BY_ENV, HCCL_COMM_CONFIG_WORLD_RANKID,
                        HCCL_COMM_CONFIG_JOBID, HCCL_COMM_CONFIG_ACLGRAPH_ZEROCOPY_ENABLE,
                        HCCL_COMM_CONFIG_EXEC_TIMEOUT, HCCL_COMM_CONFIG_ALGO,
                        HCCL_COMM_CONFIG_RETRY, HCCL_COMM_CONFIG_BUFFER_NAME,
                        HCCL_COMM_CONFIG_RESERVED));
static_assert(CountFrom(0, HCCL_COMM_STATUS_READY, HCCL_COMM_STATUS_SUSPENDING));
static_assert(CountFrom(254, HCCL_COMM_STATUS_INVALID, HCCL_COMM_STATUS_RESERVED));
static_assert(CountFrom(-1, HCCL_COMM_STATE_PHASE_INVALID, HCCL_COMM_STATE_PHASE_DESTROY_PRE,
                        HCCL_COMM_STATE_PHASE_DESTROY_POST, HCCL_COMM_STATE_PHASE_RESUME_PRE,
                        HCCL_COMM_STATE_PHASE_RESUME_POST));
static_assert(CountFrom(0, HCCL_CMD_INVALID, HCCL_CMD_BROADCAST, HCCL_CMD_ALLREDUCE,
                        HCCL_CMD_REDUCE, HCCL_CMD_SEND, HCCL_CMD_RECEIVE, HCCL_CMD_ALLGATHER,
                        HCCL_CMD_REDUCE_SCATTER, HCCL_CMD_ALLTOALLV, HCCL_CMD_ALLTOALLVC,
                        HCCL_CMD_ALLTOALL, HCCL_CMD_GATHER, HCCL_CMD_SCATTER,
                        HCCL_CMD_BATCH_SEND_RECV, HCCL_CMD_BATCH_PUT, HCCL_CMD_BATCH_GET,
                        HCCL_CMD_ALLGATHER_V, HCCL_CMD_REDUCE_SCATTER_V, HCCL_CMD_BATCH_WRITE));
static_assert(CountFrom(20, HCCL_CMD_HALF_ALLTOALLV, HCCL_CMD_ALL));
static_assert(CountFrom(100, HCCL_CMD_FINALIZE, HCCL_CMD_INTER_GROUP_SYNC, HCCL_CMD_INIT,
                        HCCL_CMD_BARRIER, HCCL_CMD_MAX));
static_assert(CountFrom(-1, HCCL_OP_EXPANSION_MODE_INVALID, HCCL_OP_EXPANSION_MODE_AI_CPU,
                        HCCL_OP_EXPANSION_MODE_AIV, HCCL_OP_EXPANSION_MODE_HOST,
                        HCCL_OP_EXPANSION_MODE_HOST_TS, HCCL_OP_EXPANSION_MODE_CCU_MS,
                        HCCL_OP_EXPANSION_MODE_CCU_SCHED, HCCL_OP_EXPANSION_AIV_ONLY));
static_assert(CountFrom(-1, HCCL_CONFIG_TYPE_INVALID, HCCL_CONFIG_TYPE_OP_EXPANSION_MODE,
                        HCCL_CONFIG_TYPE_HCCL_ALGO));

static_assert(CountFrom(0, ACL_MEMCPY_HOST_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE,
                        ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_DEVICE_TO_DEVICE, ACL_MEMCPY_DEFAULT,
                        ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE, ACL_MEMCPY_INNER_DEVICE_TO_DEVICE,
                        ACL_MEMCPY_INTER_DEVICE_TO_DEVICE));
static_assert(CountFrom(0, ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEM_MALLOC_HUGE_ONLY,
                        ACL_MEM_MALLOC_NORMAL_ONLY, ACL_MEM_MALLOC_HUGE_FIRST_P2P,
                        ACL_MEM_MALLOC_HUGE_ONLY_P2P, ACL_MEM_MALLOC_NORMAL_ONLY_P2P,
                        ACL_MEM_MALLOC_HUGE1G_ONLY, ACL_MEM_MALLOC_HUGE1G_ONLY_P2P));
static_assert(CountFrom(0, ACL_DDR_MEM, ACL_HBM_MEM, ACL_DDR_MEM_HUGE, ACL_DDR_MEM_NORMAL,
                        ACL_HBM_MEM_HUGE, ACL_HBM_MEM_NORMAL));
static_assert(CountFrom(0, ACL_STREAM_STATUS_COMPLETE, ACL_STREAM_STATUS_NOT_READY));
static_assert(CountFrom(0, ACL_EVENT_RECORDED_STATUS_NOT_READY,
                        ACL_EVENT_RECORDED_STATUS_COMPLETE));
static_assert(CountFrom(0, ACL_CALLBACK_NO_BLOCK, ACL_CALLBACK_BLOCK));
static_assert(CountFrom(0, ACL_RT_OVERFLOW_MODE_SATURATION, ACL_RT_OVERFLOW_MODE_INFNAN,
                        ACL_RT_OVERFLOW_MODE_UNDEF));
static_assert(CountFrom(0, ACL_MEM_LOCATION_TYPE_HOST, ACL_MEM_LOCATION_TYPE_DEVICE,
                        ACL_MEM_LOCATION_TYPE_UNREGISTERED, ACL_MEM_LOCATION_TYPE_MANAGED,
                        ACL_MEM_LOCATION_TYPE_HOST_NUMA));
static_assert(CountFrom(0, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM,
                        ACL_RT_MEM_ALLOC_GRANULARITY_RECOMMENDED));
static_assert(CountFrom(0, ACL_DEVICE, ACL_HOST));

static_assert(sizeof(HcclRootInfo) == 4108 && alignof(HcclRootInfo) == 1);

static_assert(sizeof(HcclConfigValue) == 4 && alignof(HcclConfigValue) == 4);

static_assert(sizeof(HcclSendRecvItem) == 32 && alignof(HcclSendRecvItem) == 8);
static_assert(offsetof(HcclSendRecvItem, buf) == 8);
static_assert(offsetof(HcclSendRecvItem, count) == 16);
static_assert(offsetof(HcclSendRecvItem, dataType) == 24);
static_assert(offsetof(HcclSendRecvItem, remoteRank) == 28);

static_assert(sizeof(HcclCommConfig) == 2248 && alignof(HcclCommConfig) == 8);
static_assert(offsetof(HcclCommConfig, hcclBufferSize) == 24);
static_assert(offsetof(HcclCommConfig, hcclDeterministic) == 28);
static_assert(offsetof(HcclCommConfig, hcclCommName) == 32);
static_assert(offsetof(HcclCommConfig, hcclUdi) == 160);
static_assert(offsetof(HcclCommConfig, hcclOpExpansionMode) == 288);
static_assert(offsetof(HcclCommConfig, hcclRdmaTrafficClass) == 292);
static_assert(offsetof(HcclCommConfig, hcclRdmaServiceLevel) == 296);
static_assert(offsetof(HcclCommConfig, hcclWorldRankID) == 300);
static_assert(offsetof(HcclCommConfig, hcclJobID) == 304);
static_assert(offsetof(HcclCommConfig, aclGraphZeroCopyEnable) == 312);
static_assert(offsetof(HcclCommConfig, hcclExecTimeOut) == 316);
static_assert(offsetof(HcclCommConfig, hcclAlgo) == 320);
static_assert(offsetof(HcclCommConfig, hcclRetryEnable) == 1920);
static_assert(offsetof(HcclCommConfig, hcclRetryParams) == 1970);
static_assert(offsetof(HcclCommConfig, hcclBufferName) == 2098);
static_assert(offsetof(HcclCommConfig, hcclQos) == 2228);
static_assert(offsetof(HcclCommConfig, hcclSymWinMaxMemSizePerRank) == 2232);
static_assert(offsetof(HcclCommConfig, hcclChannelSqDepth) == 2240);

static_assert(sizeof(aclrtPhysicalMemProp) == 32 && alignof(aclrtPhysicalMemProp) == 8);
static_assert(offsetof(aclrtPhysicalMemProp, allocationType) == 4);
static_assert(offsetof(aclrtPhysicalMemProp, memAttr) == 8);
static_assert(offsetof(aclrtPhysicalMemProp, location.id) == 12);
static_assert(offsetof(aclrtPhysicalMemProp, location.type) == 16);
static_assert(offsetof(aclrtPhysicalMemProp, reserve) == 24);

}  // namespace
}  // namespace hcclx
