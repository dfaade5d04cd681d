/* For plugins whose resources are set up on one thread and released on another. */
#ifndef HCCLX_HCCL_HCCLX_CONTEXT_H_
#define HCCLX_HCCL_HCCLX_CONTEXT_H_

#include "hccl_types.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef void* HcclxContextManager;

HcclResult HcclxContextManagerCreate(HcclxContextManager* manager);

/* Counted, and safe from any thread. The first call records the calling thread's device and
 * context, runs `acquire(arg)` and keeps `release` and `arg`; if that fails, nothing is counted.
 * Either function may be null. Neither may call this manager. */
HcclResult HcclxContextManagerInitialize(HcclxContextManager manager, HcclResult (*acquire)(void*),
                                         HcclResult (*release)(void*), void* arg);

/* The last call runs `release(arg)` bound to the recorded context, even if the device has been
 * reset since, then gives the thread back its own binding. An extra call does nothing. */
HcclResult HcclxContextManagerFinalize(HcclxContextManager manager);

/* Finalizes, whatever the count, and frees the manager. Null succeeds. */
HcclResult HcclxContextManagerDestroy(HcclxContextManager manager);

/* Leaves `message` for this thread's next aclGetRecentErrMsg. Null clears it. */
void HcclxSetRecentErrMsg(const char* message);

#ifdef __cplusplus
}
#endif

#endif
