/* Adding new processes to a running communicator, as after HcclxCommShrink. */
#ifndef HCCL_HCCLX_GROW_H_
#define HCCL_HCCLX_GROW_H_

#include "hccl/hccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Every rank of comm calls it with the same nRanks and the same unused root info, once its calls on
 * comm have ended. It aborts comm, and gives a communicator of nRanks ranks in which the callers
 * keep their numbers. The others call HcclxCommJoin, within timeoutMs (-1: HCCL_CONNECT_TIMEOUT).
 *
 * If a new rank is missing or any rank is lost meanwhile, it logs the cause and acts as
 * HcclxCommShrink, alike on every rank. HcclGetRankSize tells which has happened. */
HcclResult HcclxCommGrow(HcclComm comm, uint32_t nRanks, const HcclRootInfo* rootInfo,
                         int32_t timeoutMs, HcclComm* out);

/* For a new process, whose rank is from the old size up to nRanks - 1. config may be null. It fails
 * unless all the old ranks go on with this one. */
HcclResult HcclxCommJoin(uint32_t nRanks, const HcclRootInfo* rootInfo, uint32_t rank,
                         int32_t timeoutMs, const HcclCommConfig* config, HcclComm* comm);

/* Sets *otherRank to the rank in other of the process that is rank in comm, or to -1 if it has
 * none. One must have been shrunk or split from the other. */
HcclResult HcclxCommTranslateRank(HcclComm comm, uint32_t rank, HcclComm other, int32_t* otherRank);

#ifdef __cplusplus
}
#endif

#endif /* HCCL_HCCLX_GROW_H_ */
