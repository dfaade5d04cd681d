/* What hcclx offers beyond HCCL. */
#ifndef HCCL_HCCLX_H_
#define HCCL_HCCLX_H_

#include "hccl/hccl.h"
#include "hcclx_context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Bitwise reductions of integer types, accepted wherever an HcclReduceOp is. */
#define HCCLX_REDUCE_BAND ((HcclReduceOp)64)
#define HCCLX_REDUCE_BOR ((HcclReduceOp)65)
#define HCCLX_REDUCE_BXOR ((HcclReduceOp)66)

/* Creates the job's communicator under hcclx run, mpirun, srun or torchrun. A thread with no device
 * is given the one that its local rank suggests. */
HcclResult HcclxCommInitFromEnv(HcclComm* comm);

/* Fails the communicator's pending and future operations, here and on every rank that can be
 * reached. Needs no peer and works from any thread, even while another waits in HcclCommDestroy.
 * The handle can still be shrunk and destroyed. */
HcclResult HcclxCommAbort(HcclComm comm);

/* Aborts comm, and gives the ranks that call this a new communicator, in their old order. A rank
 * that is not known to be lost has timeoutMs (-1: HCCL_CONNECT_TIMEOUT) to call it too. Fails on
 * the smaller side of a partition. */
HcclResult HcclxCommShrink(HcclComm comm, int32_t timeoutMs, HcclComm* out);

/* Sets the limit that HCCL_EXEC_TIMEOUT sets, for this rank of this communicator. 0 is forever. */
HcclResult HcclxCommSetExecTimeout(HcclComm comm, int64_t timeoutMs);

/* Blocks until every rank has called it, and names those that have not after timeoutMs (-1: the
 * communicator's execution timeout). Uses no stream or device, and may run beside collectives. A
 * timeout leaves the communicator usable. */
HcclResult HcclxHostBarrier(HcclComm comm, int32_t timeoutMs);

/* HcclSend and HcclRecv with a tag; those two use tag 0. Messages with one tag arrive in order, and
 * those with different tags in any order. */
HcclResult HcclxSend(const void* buf, uint64_t count, HcclDataType dataType, uint32_t destRank,
                     uint32_t tag, HcclComm comm, aclrtStream stream);
HcclResult HcclxRecv(void* buf, uint64_t count, HcclDataType dataType, uint32_t srcRank,
                     uint32_t tag, HcclComm comm, aclrtStream stream);

/* Sets *srcRank to a rank whose message with this tag no receive has claimed, or to -1. Does not
 * block, so a message may show only at a later call. A send of more than 64 KiB shows too, and goes
 * on waiting for its receive. */
HcclResult HcclxProbe(HcclComm comm, uint32_t tag, int32_t* srcRank);

/* Labels the calling thread's later operator calls, until it is changed. Null clears it. Ranks
 * whose labels differ disagree, and a diagnosis shows the label. It is for a framework that sends
 * something other than what its user asked for, such as a sum for an average. */
HcclResult HcclxSetCallLabel(const char* label);

/* Creates a stream that has no thread of its own. Its tasks run only within aclrtStreamQuery, a
 * wait for the stream, or HcclCommDestroy. It takes no host functions or callbacks. */
HcclResult HcclxCreatePolledStream(aclrtStream* stream);

/* The algorithm of the communicator's latest collective, as static text such as "mesh-two-shot". */
HcclResult HcclxCommGetLastAlgorithm(HcclComm comm, const char** name);

/* The payload bytes that this rank has sent over "dma", "tcp", "ucx" or "all". */
HcclResult HcclxCommGetBytesSent(HcclComm comm, const char* transport, uint64_t* bytes);

#ifdef __cplusplus
}
#endif

#endif /* HCCL_HCCLX_H_ */
