// What is particular to GPUs. The other suites run on them too, under HCCLX_DEVICE=cuda.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <thread>

#include "test/device/cuda/gpu_job.h"

namespace hcclx::test {
namespace {

CUcontext CurrentCudaContext() {
  CUcontext context = nullptr;
  EXPECT_OK(CUDA(cuCtxGetCurrent)(&context));
  return context;
}

// The host's results, which its own suite checks, are kept in memory that both jobs share.
TEST(Kernels, GiveTheSameBitsAsTheHostAtAnyAlignment) {
  constexpr size_t kBytes = 3 * 8192 * 2 + 1000, kShared = 16 * kMiB;
  auto* const results = static_cast<std::byte*>(
      mmap(nullptr, kShared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  for (const std::string device : {"host", "cuda"}) {
    RunJob({3, kThreads, {{"HCCLX_DEVICE", device}, {"HCCL_DETERMINISTIC", "strict"}}},
           [&](Rank& rank) {
             std::byte* const memory = Allocate(kBytes + 8);
             std::byte* result = results;
             for (const HcclDataType type : kReducibleTypes) {
               std::vector<HcclReduceOp> ops(std::begin(kReductions), std::end(kReductions));
               if (type <= HCCL_DATA_TYPE_INT32 || type == HCCL_DATA_TYPE_UINT64) {
                 ops.insert(ops.end(), {HCCLX_REDUCE_BAND, HCCLX_REDUCE_BOR, HCCLX_REDUCE_BXOR});
               }
               const size_t count = kBytes / BytesPer(type);
               for (const HcclReduceOp op : ops) {
                 for (std::byte* data : {memory, memory + BytesPer(type) * (rank.id % 2)}) {
                   Write(data, Noise(type, Hash(type, op, rank.id), count));
                   EXPECT_OK(HcclAllReduce(data, data, count, type, op, rank.comm, rank.stream));
                   rank.Synchronize();
                   const Bytes sum = Read(data, kBytes);
                   if (device == "host" && rank.id == 0) std::ranges::copy(sum, result);
                   EXPECT_TRUE(device == "host" || std::equal(sum.begin(), sum.end(), result))
                       << "type " << type << ", op " << op;
                   result += kBytes;
                 }
               }
             }
             EXPECT_OK(aclrtFree(memory));
           });
  }
  munmap(results, kShared);
}

TEST(Kernels, TakeMoreOperandsThanFitInTheirArguments) {
  RunJob(GpuJob(18, kThreads), [](Rank& rank) {
    RunAndVerify(
        {{.count = 100'003, .type = HCCL_DATA_TYPE_INT16}, {.count = 50'001, .on_heap = kOddRanks}},
        rank);
  });
}

TEST(Devices, TakeTheGpusInTurnAndBindTheirContexts) {
  RunJob(Alone(), [](Rank& /*rank*/) {
    int gpus = 0;
    EXPECT_OK(CUDA(cuDeviceGetCount)(&gpus));
    for (const int32_t device : {5, 2, 1, 0}) {
      CUdevice gpu = -1;
      EXPECT_OK(aclrtSetDevice(device));
      EXPECT_OK(CUDA(cuCtxGetDevice)(&gpu));
      EXPECT_EQ(gpu, device % gpus);
    }
  });
}

TEST(Devices, FinalizeBindsTheRecordedCudaContextAndGivesBackTheThreadsOwn) {
  RunJob(Alone(), [](Rank& /*rank*/) {
    for (const bool bound : {false, true}) {
      HcclxContextManager manager = nullptr;
      CUcontext seen = nullptr;
      const auto release = [](void* result) {
        *static_cast<CUcontext*>(result) = CurrentCudaContext();
        return HCCL_SUCCESS;
      };
      EXPECT_OK(HcclxContextManagerCreate(&manager));
      EXPECT_OK(
          HcclxContextManagerInitialize(manager, nullptr, release, static_cast<void*>(&seen)));
      std::thread([&] {
        EXPECT_OK(bound ? aclrtSetDevice(1) : 0);
        CUcontext own = CurrentCudaContext();
        EXPECT_OK(HcclxContextManagerDestroy(manager));
        EXPECT_EQ(CurrentCudaContext(), own);
      }).join();
      EXPECT_NE(seen, nullptr);
      EXPECT_EQ(seen, CurrentCudaContext());
    }
  });
}

TEST(Devices, HostRanksAndGpuRanksDoNotMakeOneJob) {
  // The host rank is a thread of the first process, and the GPU rank a process that it forks.
  RunJob({.size = 1, .environment = {{"HCCLX_DEVICE", "host"}}, .connects = false}, [](Rank& rank) {
    const HcclRootInfo info = rank.ShareRootInfo();
    const pid_t child = fork();
    if (child == 0) {
      setenv("HCCLX_DEVICE", "cuda", 1);
      EXPECT_OK(aclrtSetDevice(1));
    }
    HcclComm comm = nullptr;
    EXPECT_TRUE(Refused(HcclCommInitRootInfo(2, &info, child == 0 ? 1 : 0, &comm), HCCL_E_PARA,
                        "has HCCLX_DEVICE=cuda, but rank 0"));
    if (child == 0) _exit(0);
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
}

TEST(Devices, CallsLeaveTheCaptureOfAGraphAlone) {
  for (const Ranks ranks : {kThreads, kProcesses}) {
    RunJob(GpuJob(2, ranks), [](Rank& rank) {
      CUstream stream = nullptr;
      CUgraph graph = nullptr;
      if (rank.id == 0) {
        EXPECT_OK(CUDA(cuStreamCreateWithPriority)(&stream, CU_STREAM_NON_BLOCKING, 0));
        EXPECT_OK(CUDA(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
      }
      rank.Barrier();
      RunAndVerify({{.count = kMiB}, {.count = 1001, .on_heap = kEveryRank}}, rank);
      rank.Barrier();
      EXPECT_OK(rank.id == 0 ? CUDA(cuStreamEndCapture)(stream, &graph) : CUDA_SUCCESS);
      CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
      EXPECT_OK(CUDA(cuThreadExchangeStreamCaptureMode)(&mode));
      EXPECT_EQ(mode, CU_STREAM_CAPTURE_MODE_GLOBAL);
    });
  }
}

TEST(TwoGpus, OneFillsAnothersMemory) {
  for (const char* apart : {"0", "1"}) {
    RunJob(Alone({{"SIMULATED_NO_PEERS", apart}}), [](Rank& rank) {
      constexpr size_t kSize = 5 * kMiB + 1;
      std::byte* const memory = Allocate(kSize);
      EXPECT_OK(aclrtSetDevice(1));
      EXPECT_OK(aclrtMemset(memory, kSize, 7, kSize));
      EXPECT_TRUE(Read(memory, kSize) == Bytes(kSize, std::byte{7}));
      EXPECT_OK(aclrtSetDevice(static_cast<int32_t>(rank.id)));
    });
  }
}

// As PyTorch's is with cudaMallocAsync or expandable segments.
TEST(TwoGpus, OneWorksOnMemoryFromAnothersPool) {
  for (const Ranks ranks : {kThreads, kProcesses}) {
    RunJob(GpuJob(2, ranks), [](Rank& rank) {
      constexpr size_t kCount = 700'001;
      CUdeviceptr pooled = 0;
      EXPECT_OK(aclrtSetDevice(static_cast<int32_t>(1 - rank.id)));
      EXPECT_OK(CUDA(cuMemAllocAsync)(&pooled, 4 * kCount, nullptr));
      EXPECT_OK(CUDA(cuCtxSynchronize)());
      EXPECT_OK(aclrtSetDevice(static_cast<int32_t>(rank.id)));
      auto* const data = std::bit_cast<std::byte*>(pooled);
      EXPECT_OK(aclrtMemset(data, 4 * kCount, 7, 4 * kCount));
      EXPECT_TRUE(Read(data, 4 * kCount) == Bytes(4 * kCount, std::byte{7}));
      for (int call = 0; call < 2; ++call) SumAndVerify(data, kCount, rank);
    });
  }
}

TEST(TwoGpus, WithoutPeerAccessEveryKindOfJobWorks) {
  NEEDS_SIMULATOR("take peer access away");
  const auto works = [](Rank& rank) {
    RunAndVerify({{kAllReduce, 2'000'003}, {kAlltoAll}, {kSendRecv}, {kSendRecv, kMiB}}, rank);
  };
  RunJob(GpuJob(3, kThreads, {{"SIMULATED_NO_PEERS", "1"}}), works);
  RunJob(GpuJob(3, kProcesses, {{"SIMULATED_NO_PEERS", "1"}, {"HCCLX_TRANSPORT", "tcp"}}), works);
  RunJob(GpuJob(3, kProcesses, {{"SIMULATED_NO_PEERS", "1"}}), works);
}

}  // namespace
}  // namespace hcclx::test
