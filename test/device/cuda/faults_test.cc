// Lost ranks, aborts, and GPUs that fault or stall.
#include <unistd.h>

#include <thread>

#include "test/device/cuda/gpu_job.h"

namespace hcclx::test {
namespace {

TEST(Faults, ALostRankIsNamedAndHoldsNeitherTheGpuNorItsMemory) {
  RunJob(GpuJob(3, kProcesses), [](Rank& rank) {
    const size_t before = Available();
    {
      CheckedCall first({.count = 2 * kMiB}, rank.comm), second({.count = kMiB}, rank.comm);
      for (int call = 0; call < 2; ++call) EXPECT_OK(first.Enqueue(rank.stream));
      rank.Synchronize();
      rank.Barrier();
      if (rank.id == 1) _exit(0);
      if (second.Enqueue(rank.stream) == HCCL_SUCCESS) {
        EXPECT_EQ(aclrtSynchronizeStream(rank.stream), ACL_ERROR_RT_INTERNAL_ERROR);
      }
      EXPECT_NE(RecentError().find("rank 1 ("), std::string::npos);
    }
    HcclComm survivors = nullptr;
    EXPECT_OK(HcclxCommShrink(rank.comm, 60'000, &survivors));
    RunAndVerify({{.count = kMiB}}, survivors, rank.stream);
    // Links keep their slots until they are replaced or destroyed.
    EXPECT_OK(HcclCommResume(survivors));
    EXPECT_OK(HcclCommDestroy(std::exchange(rank.comm, nullptr)));
    for (int round = 0; round < 2; ++round) {
      EXPECT_OK(HcclxHostBarrier(survivors, 60'000));
      Available();
    }
    // The device keeps buffers for operands on the host, and a real driver some for itself.
    EXPECT_GE(Available() + (Simulated() ? 8 : 128) * kMiB, before);
    EXPECT_OK(HcclCommDestroy(survivors));
  });
}

TEST(Faults, AnAbortEndsACallWhoseBuffersAreThenFreedBeforeThePeerComes) {
  for (const Ranks ranks : {kThreads, kProcesses}) {
    RunJob(GpuJob(2, ranks), [](Rank& rank) {
      RunAndVerify({{.count = kMiB}}, rank);
      if (rank.id == 1) rank.Barrier();
      {
        CheckedCall call({.count = 2 * kMiB}, rank.comm);
        const HcclResult result = call.Enqueue(rank.stream);
        if (rank.id == 0) {
          EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(rank.stream, 50),
                    ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
          EXPECT_OK(HcclxCommAbort(rank.comm));
        }
        EXPECT_TRUE(result != HCCL_SUCCESS || aclrtSynchronizeStream(rank.stream) != ACL_SUCCESS);
        EXPECT_NE(RecentError().find("abort"), std::string::npos);
      }
      if (rank.id == 0) rank.Barrier();
      rank.Barrier();
    });
  }
}

// Returns the error's text, which every rank must get.
std::string FailedAllReduce(const Rank& rank) {
  CheckedCall call({.count = 100'000}, rank.comm);
  rank.Barrier();
  EXPECT_TRUE(call.Enqueue(rank.stream) != HCCL_SUCCESS ||
              aclrtSynchronizeStream(rank.stream) != ACL_SUCCESS);
  std::string text = RecentError();
  rank.Barrier();
  return text;
}

TEST(Faults, AKernelThatFaultsFailsEveryRankWithItsCause) {
  NEEDS_SIMULATOR("make a correct kernel fault");
  RunJob(GpuJob(3, kProcesses), [](Rank& rank) {
    if (rank.id == 2) setenv("SIMULATED_FAULT", "1", 1);
    const std::string text = FailedAllReduce(rank);
    EXPECT_NE(text.find("CUDA cannot finish"), std::string::npos) << text;
    EXPECT_TRUE(rank.id == 2 || text.find("rank 2 (") != std::string::npos) << text;
  });
}

TEST(Faults, AGpuThatRunsNothingBlocksNoQueryAndTimesOutForGood) {
  NEEDS_SIMULATOR("stall a GPU");
  RunJob(Alone({{"HCCL_EXEC_TIMEOUT", "1"}}), [](Rank& rank) {
    std::byte* const memory = Allocate(100);
    CUDA(SimulatedHoldGpu)(0, true);
    EXPECT_OK(aclrtMemsetAsync(memory, 100, 1, 100, rank.stream));
    aclrtStreamStatus status = ACL_STREAM_STATUS_COMPLETE;
    EXPECT_OK(aclrtStreamQuery(rank.stream, &status));
    EXPECT_EQ(status, ACL_STREAM_STATUS_NOT_READY);
    EXPECT_TRUE(Refused(aclrtSynchronizeStream(rank.stream), ACL_ERROR_RT_TASK_TIMEOUT, "GPU 0"));
    CUDA(SimulatedHoldGpu)(0, false);
    EXPECT_TRUE(Refused(aclrtMemset(memory, 100, 2, 100), ACL_ERROR_RT_TASK_TIMEOUT, "may still"));
  });
}

// Queues an allreduce that rank 1's GPU does not run. Rank 1's first step is the sum of its half.
void StallInAllReduce(std::byte* data, size_t count, const Rank& rank) {
  SumAndVerify(data, count, rank);
  rank.Barrier();
  if (rank.id == 1) CUDA(SimulatedHoldGpu)(1, true);
  EXPECT_OK(HcclAllReduce(data, data, count, HCCL_DATA_TYPE_FP32, HCCL_REDUCE_SUM, rank.comm,
                          rank.stream));
  while (rank.id == 1 && !CUDA(SimulatedGpuHasWork)(1)) std::this_thread::yield();
  rank.Barrier();
}

void RunStalledStep() {
  CUDA(SimulatedHoldGpu)(1, false);
  EXPECT_OK(CUDA(cuCtxSynchronize)());
}

TEST(LateWrites, NoneReachesTheOutputOfACallThatWasAborted) {
  NEEDS_SIMULATOR("stall a GPU");
  for (const Ranks ranks : {kThreads, kProcesses}) {
    RunJob(GpuJob(2, ranks), [](Rank& rank) {
      const Bytes next = Noise(HCCL_DATA_TYPE_FP32, rank.id, kMiB);
      std::byte* const data = Allocate(next.size());
      StallInAllReduce(data, kMiB, rank);
      if (rank.id == 0) {
        EXPECT_OK(HcclxCommAbort(rank.comm));
        // A thread's step writes this output, so the call must outlast it. A process's stays held.
        const std::jthread release([] {
          std::this_thread::sleep_for(std::chrono::milliseconds(300));
          CUDA(SimulatedHoldGpu)(1, false);
        });
        EXPECT_NE(aclrtSynchronizeStream(rank.stream), ACL_SUCCESS);
        Write(data, next);
      }
      rank.Barrier();
      if (rank.id == 1) {
        RunStalledStep();
        EXPECT_NE(aclrtSynchronizeStream(rank.stream), ACL_SUCCESS);
      }
      rank.Barrier();
      EXPECT_TRUE(rank.id == 1 || Read(data, next.size()) == next);
    });
  }
}

TEST(LateWrites, NoneReachesMemoryThatIsAllocatedAfterAStepTimedOut) {
  NEEDS_SIMULATOR("stall a GPU");
  RunJob(GpuJob(2, kThreads, {{"HCCL_EXEC_TIMEOUT", "1"}}), [](Rank& rank) {
    constexpr size_t kCount = 200'000;
    const Bytes next = Noise(HCCL_DATA_TYPE_FP32, rank.id, kCount);
    EXPECT_OK(HcclxCommSetExecTimeout(rank.comm, 60'000));  // Only the GPU's step may time out.
    Allocate(100);  // It keeps the block from going back to the driver.
    std::byte* data = Allocate(next.size());
    StallInAllReduce(data, kCount, rank);
    EXPECT_NE(aclrtSynchronizeStream(rank.stream), ACL_SUCCESS);
    if (rank.id == 0) {
      EXPECT_OK(aclrtFree(data));
      Write(data = Allocate(next.size()), next);
    }
    rank.Barrier();
    if (rank.id == 1) RunStalledStep();
    rank.Barrier();
    EXPECT_TRUE(rank.id == 1 || Read(data, next.size()) == next);
  });
}

}  // namespace
}  // namespace hcclx::test
