// The C interface, from a library that is opened by path. Linking it would bind its Protobuf to
// PyTorch's copy, and its name to CANN's library of the same name if that is loaded.
#pragma once

#include <chrono>
#include <exception>
#include <string>

#include "hccl/hcclx.h"
#include "hccl/hcclx_check.h"
#include "hccl/hcclx_fault.h"
#include "hccl/hcclx_grow.h"

// clang-format off
#define HCCLX_TORCH_CALLS(X)                                                                      \
  X(aclGetRecentErrMsg) X(aclrtCreateStream) X(aclrtDestroyStream) X(aclrtFree) X(aclrtFreeHost)  \
  X(aclrtGetDevice) X(aclrtGetDeviceCount) X(aclrtMalloc) X(aclrtMallocHost) X(aclrtSetDevice)    \
  X(aclrtStreamQuery) X(aclrtSynchronizeStream) X(aclrtSynchronizeStreamWithTimeout)              \
  X(HcclAllGather) X(HcclAllGatherV) X(HcclAllReduce) X(HcclAlltoAllV)                            \
  X(HcclBarrier) X(HcclBroadcast) X(HcclCommDestroy) X(HcclCommInitRootInfoConfig)                \
  X(HcclGetCommAsyncError) X(HcclGetRankId) X(HcclGetRankSize) X(HcclGetRootInfo) X(HcclReduce)   \
  X(HcclReduceScatter) X(HcclReduceScatterV) X(HcclScatter)                                       \
  X(HcclxCommAbort) X(HcclxCommGetBytesSent) X(HcclxCommSetExecTimeout) X(HcclxCommShrink)        \
  X(HcclxCommGrow) X(HcclxCommJoin) X(HcclxCommTranslateRank)                                     \
  X(HcclxCreatePolledStream) X(HcclxHostBarrier) X(HcclxProbe) X(HcclxRecv) X(HcclxSend)          \
  X(HcclxSetCallLabel) X(HcclxGetHostAddress) X(HcclxStreamDisableChecks)                         \
  X(HcclxResumeChecks) X(HcclxSuspendChecks)                                                      \
  /* For the npu device alone. */                                                                 \
  X(aclrtCreateEventExWithFlag) X(aclrtDestroyEvent) X(aclrtEventElapsedTime)                     \
  X(aclrtGetCurrentContext) X(aclrtGetMemInfo) X(aclrtGetSocName) X(aclrtLaunchHostFunc)          \
  X(aclrtQueryEventStatus) X(aclrtRecordEvent) X(aclrtSetCurrentContext) X(aclrtStreamWaitEvent)  \
  X(aclrtSynchronizeEventWithTimeout) X(HcclGetCommName) X(HcclGroupEnd) X(HcclGroupStart)        \
  X(HcclxCheckAllocatorOom) X(HcclxCheckOperatorOom) X(aclrtStreamGetId) X(HcclxChecksEnabled)    \
  X(HcclxDeclareAccesses) X(HcclxForgetAccesses)
// clang-format on

namespace hcclx::pytorch {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;
inline constexpr Clock::time_point kNever = Clock::time_point::max();

// A limit that is not positive, or too long for the clock, is none.
Clock::time_point DeadlineAfter(Milliseconds limit);

// The reverse: zero for kNever, and otherwise positive.
Milliseconds TimeUntil(Clock::time_point deadline);

// Long waits call one of these every kCheckInterval. It throws to end the wait.
using InterruptCheck = void (*)();
inline void IgnoreInterrupts() {}
inline constexpr Milliseconds kCheckInterval{100};

struct Api {
// NOLINTNEXTLINE(bugprone-macro-parentheses): a declaration.
#define HCCLX_DECLARE(name) decltype(&::name) name = nullptr;
  HCCLX_TORCH_CALLS(HCCLX_DECLARE)
#undef HCCLX_DECLARE
};
inline Api api;

// Fills in `api`.
void OpenRuntime(const std::string& path);

// Also chooses this process's device.
void LoadRuntime(const std::string& path, uint32_t local_rank);

// Whether HCCLX_DEVICE was cuda when the runtime was loaded.
bool UsesGpu();
// CUDA's index of this process's device, or -1 for a host device.
int RuntimeGpu();

// Gives the calling thread this process's device, which streams and allocations need. Its current
// CUDA device stays as it is.
void BindThread();

// Throws DistBackendError.
[[noreturn]] void Fail(const std::string& message);

// Throw OutOfMemoryError or DistBackendError with the runtime's diagnosis.
void Check(HcclResult result);
void CheckAcl(aclError result);
void CheckAsyncError(HcclComm comm);

// Prints `message`, and then the text of `error`.
void Warn(const std::string& message, const std::exception_ptr& error);

// While one exists, an emulated chip does not check this thread's calls or count its waits.
class ScopedSuspendChecks {
 public:
  ScopedSuspendChecks() { api.HcclxSuspendChecks(); }
  ~ScopedSuspendChecks() { api.HcclxResumeChecks(); }
  ScopedSuspendChecks(const ScopedSuspendChecks&) = delete;
  ScopedSuspendChecks& operator=(const ScopedSuspendChecks&) = delete;
};

// Labels this thread's calls while it exists. An empty label costs nothing.
class ScopedCallLabel {
 public:
  explicit ScopedCallLabel(const std::string& label) : set_(!label.empty()) {
    if (set_) Check(api.HcclxSetCallLabel(label.c_str()));
  }
  ~ScopedCallLabel() {
    if (set_) api.HcclxSetCallLabel(nullptr);
  }
  ScopedCallLabel(const ScopedCallLabel&) = delete;
  ScopedCallLabel& operator=(const ScopedCallLabel&) = delete;

 private:
  const bool set_;
};

}  // namespace hcclx::pytorch
