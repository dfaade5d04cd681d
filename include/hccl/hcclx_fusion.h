/* Allreduce fusion: which gradients go together, and one collective for all of them. */
#ifndef HCCLX_HCCL_HCCLX_FUSION_H_
#define HCCLX_HCCL_HCCLX_FUSION_H_

#include <stdint.h>

#include "hccl.h"

#ifdef __cplusplus
extern "C" {
#endif

#define HCCLX_COUNT_UNKNOWN UINT64_MAX

/* An allreduce node of a graph, with GE's attributes. */
typedef struct HcclxFusionNode {
  const char* group; /* Null is the world. */
  uint64_t count;    /* Or HCCLX_COUNT_UNKNOWN. */
  HcclDataType dataType;
  HcclReduceOp op;
  int64_t fusion;   /* 0 never, 1 by the group's split strategy, 2 by fusionId. */
  int64_t fusionId; /* -1 with fusion 1; from 0 to 2^31-1 with fusion 2. */
} HcclxFusionNode;

/* Puts node i in bucket bucketOfNode[i]; one that cannot fuse gets a bucket to itself. `nodes` are
 * in the order in which they become ready, and so are the buckets' numbers. Unless bufferBytes is
 * 0, buckets are first cut to fit it, as GE does in a graph with unknown shapes. Needs no
 * communicator or device. */
HcclResult HcclxPlanFusion(const HcclxFusionNode* nodes, uint32_t nodeNum, uint64_t bufferBytes,
                           uint32_t* bucketOfNode, uint32_t* bucketNum);

typedef struct HcclxFusedTensor {
  const void* input;
  void* output; /* May be `input`. */
  uint64_t count;
} HcclxFusedTensor;

/* Reduces every tensor in one collective. All ranks must list the same counts in the same order.
 * The list is read during the call. `workspace` holds all the tensors and belongs to the call until
 * the stream has run it. It may be null if the inputs are contiguous and so are the outputs: then
 * nothing is copied. Not allowed between HcclGroupStart and HcclGroupEnd. */
HcclResult HcclxFusedAllReduce(const HcclxFusedTensor* tensors, uint32_t tensorNum,
                               HcclDataType dataType, HcclReduceOp op, void* workspace,
                               uint64_t workspaceBytes, HcclComm comm, aclrtStream stream);

#ifdef __cplusplus
}
#endif

#endif
