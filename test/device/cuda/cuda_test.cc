// What is particular to GPUs. The other suites run on them too, under HCCLX_DEVICE=cuda.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <random>
#include <thread>

#include "test/support/checked_call.h"

#define CUDA_QUOTE(name) #name
// The driver that the library has opened.
#define CUDA(name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), CUDA_QUOTE(name)))

#define NEEDS_SIMULATOR(why) \
  if (!Simulated()) GTEST_SKIP() << "only the simulated driver can " << (why)

namespace hcclx::test {
namespace {

using enum Operator;
using enum Ranks;

constexpr size_t kMiB = 1 << 20;

bool Simulated() {
  const char* path = std::getenv("LD_LIBRARY_PATH");
  return path != nullptr && std::strstr(path, "simulated-cuda") != nullptr;
}

Job GpuJob(uint32_t size, Ranks ranks, std::map<std::string, std::string> environment = {}) {
  environment.insert({"HCCLX_DEVICE", "cuda"});
  return {size, ranks, std::move(environment)};
}

Job Alone(std::map<std::string, std::string> environment = {}) {
  Job job = GpuJob(1, kThreads, std::move(environment));
  job.connects = false;
  return job;
}

std::byte* Allocate(size_t bytes) {
  void* memory = nullptr;
  EXPECT_OK(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  return static_cast<std::byte*>(memory);
}

void Write(std::byte* to, const Bytes& bytes) {
  EXPECT_OK(aclrtMemcpy(to, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE));
}

Bytes Read(const std::byte* from, size_t size) {
  Bytes bytes(size);
  EXPECT_OK(aclrtMemcpy(bytes.data(), size, from, size, ACL_MEMCPY_DEVICE_TO_HOST));
  return bytes;
}

size_t Available() {
  size_t available = 0, total = 0;
  EXPECT_OK(aclrtGetMemInfo(ACL_HBM_MEM, &available, &total));
  return available;
}

CUcontext CurrentCudaContext() {
  CUcontext context = nullptr;
  EXPECT_OK(CUDA(cuCtxGetCurrent)(&context));
  return context;
}

// Every bit pattern is as likely as any other, but a quarter of the elements are special values.
Bytes Noise(HcclDataType type, uint64_t seed, size_t count) {
  std::mt19937_64 random(seed);
  const size_t size = BytesPer(type);
  const uint64_t sign = uint64_t{1} << (8 * size - 1);
  const uint64_t special[] = {0, sign, 1, sign | 1, sign - 1, 0x7c00, 0x7f80, 0x7f800000};
  Bytes bytes(count * size);
  for (size_t at = 0; at < bytes.size(); at += size) {
    const uint64_t bits = random() % 4 == 0 ? special[random() % std::size(special)] : random();
    std::memcpy(&bytes[at], &bits, size);
  }
  return bytes;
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

TEST(Memory, CopiesAndFillsRunInStreamOrderAndMayOverlap) {
  RunJob(Alone(), [](Rank& rank) {
    constexpr size_t kSize = 5 * kMiB + 3;
    Bytes expected = Noise(HCCL_DATA_TYPE_INT8, 1, kSize);
    std::byte* const gpu_memory = Allocate(kSize);
    void* pinned = nullptr;
    EXPECT_OK(aclrtMallocHost(&pinned, kSize));
    std::memcpy(pinned, expected.data(), kSize);
    const auto copy = [&](void* to, const void* from, size_t bytes) {
      EXPECT_OK(aclrtMemcpyAsync(to, bytes, from, bytes, ACL_MEMCPY_DEFAULT, rank.stream));
    };
    aclrtEvent gate = nullptr;
    EXPECT_OK(aclrtCreateEventWithFlag(&gate, ACL_EVENT_SYNC));
    EXPECT_OK(aclrtStreamWaitEvent(rank.stream, gate));
    copy(gpu_memory, pinned, kSize);
    copy(gpu_memory + 7, gpu_memory, kSize - 7);
    copy(gpu_memory, gpu_memory + 100, kSize - 100);
    EXPECT_OK(aclrtMemsetAsync(gpu_memory + 9, 1000, 0x5a, 1000, rank.stream));
    copy(pinned, gpu_memory, kSize);
    EXPECT_EQ(std::memcmp(pinned, expected.data(), kSize), 0);
    EXPECT_OK(aclrtRecordEvent(gate, nullptr));
    rank.Synchronize();
    std::memmove(&expected[7], expected.data(), kSize - 7);
    std::memmove(expected.data(), &expected[100], kSize - 100);
    std::memset(&expected[9], 0x5a, 1000);
    EXPECT_EQ(std::memcmp(pinned, expected.data(), kSize), 0);
    EXPECT_OK(aclrtFreeHost(pinned));
    EXPECT_OK(aclrtFree(gpu_memory));
    EXPECT_EQ(aclrtFree(gpu_memory), ACL_ERROR_RT_PARAM_INVALID);
  });
}

TEST(Memory, SmallAllocationsShareBlocksAndTooLargeOnesAreRefused) {
  RunJob(Alone(), [](Rank& /*rank*/) {
    std::vector<std::byte*> all(1000);
    for (size_t i = 0; i < all.size(); ++i) Write(all[i] = Allocate(100), Noise({}, i, 100));
    for (size_t i = 0; i < all.size(); ++i) EXPECT_TRUE(Read(all[i], 100) == Noise({}, i, 100));
    EXPECT_LT(std::ranges::max(all) - std::ranges::min(all), 2 * kMiB);
    for (std::byte* memory : all) EXPECT_OK(aclrtFree(memory));
    void* memory = nullptr;
    for (const size_t bytes : {size_t{1} << 45, SIZE_MAX}) {
      EXPECT_TRUE(Refused(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST),
                          ACL_ERROR_RT_MEMORY_ALLOCATION, "CUDA cannot allocate"));
    }
  });
}

// Its owner frees it at once and without telling the library, as PyTorch's allocator may.
TEST(Memory, ForeignPointersWork) {
  for (const Ranks ranks : {kThreads, kProcesses}) {
    RunJob(GpuJob(3, ranks), [](Rank& rank) {
      constexpr HcclDataType kType = HCCL_DATA_TYPE_FP32;
      for (const size_t count : {5, 300'001, 700'001}) {
        std::vector<Bytes> inputs(rank.size);
        for (uint32_t id = 0; id < rank.size; ++id) {
          inputs[id] = ExactValues(kType, HCCL_REDUCE_SUM, count, id, count);
        }
        CUdeviceptr foreign = 0;
        EXPECT_OK(CUDA(cuMemAlloc)(&foreign, 512 + 4 * count));
        auto* data = std::bit_cast<std::byte*>(foreign + 512);
        Write(data, inputs[rank.id]);
        EXPECT_OK(HcclAllReduce(data, data, count, kType, HCCL_REDUCE_SUM, rank.comm, rank.stream));
        rank.Synchronize();
        EXPECT_TRUE(Read(data, 4 * count) == Reduced(kType, HCCL_REDUCE_SUM, inputs));
        EXPECT_OK(CUDA(cuMemFree)(foreign));
      }
    });
  }
}

TEST(Memory, WhatPeersHadOpenGoesBackToTheDriver) {
  RunJob(GpuJob(3, kProcesses), [](Rank& rank) {
    const auto settled = [&] {
      for (int round = 0; round < 2; ++round, rank.Barrier()) Available();
      return Available();
    };
    RunAndVerify({{.count = 2 * kMiB}}, rank);  // The links keep their slots.
    const size_t before = settled();
    for (uint64_t seed = 0; seed < 8; ++seed)
      RunAndVerify({{.count = 2 * kMiB, .seed = seed}}, rank);
    rank.Barrier();
    // A real GPU also keeps some for the kernels and streams.
    EXPECT_GE(settled() + (Simulated() ? 0 : 128 * kMiB), before);
    rank.Barrier();
  });
}

TEST(Memory, ItDoesSoEvenIfThePeerNeverFreesAnything) {
  RunJob(GpuJob(2, kProcesses), [](Rank& rank) {
    constexpr size_t kSize = 16 * kMiB;
    std::byte* const kept = Allocate(kSize);
    const size_t before = Available();
    for (int turn = 0; turn < 20; ++turn) {
      std::byte* const data = rank.id == 0 ? Allocate(kSize) : kept;
      EXPECT_OK(HcclBroadcast(data, kSize, HCCL_DATA_TYPE_INT8, 0, rank.comm, rank.stream));
      rank.Synchronize();
      EXPECT_OK(rank.id == 0 ? aclrtFree(data) : 0);
    }
    EXPECT_TRUE(rank.id == 1 || Available() + 10 * kSize > before);
    rank.Barrier();
  });
}

TEST(Faults, ALostRankIsNamedAndHoldsNeitherTheGpuNorItsMemory) {
  RunJob(GpuJob(3, kProcesses), [](Rank& rank) {
    const size_t before = Available();
    {
      CheckedCall first({.count = kMiB}, rank.comm), second({.count = kMiB}, rank.comm);
      EXPECT_OK(first.Enqueue(rank.stream));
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
    EXPECT_GE(Available() + (Simulated() ? 0 : 128 * kMiB), before);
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
    setenv("SIMULATED_BUSY", "1", 1);
    EXPECT_OK(aclrtMemsetAsync(memory, 100, 1, 100, rank.stream));
    aclrtStreamStatus status = ACL_STREAM_STATUS_COMPLETE;
    EXPECT_OK(aclrtStreamQuery(rank.stream, &status));
    EXPECT_EQ(status, ACL_STREAM_STATUS_NOT_READY);
    EXPECT_TRUE(Refused(aclrtSynchronizeStream(rank.stream), ACL_ERROR_RT_TASK_TIMEOUT, "GPU 0"));
    setenv("SIMULATED_BUSY", "0", 1);
    EXPECT_TRUE(Refused(aclrtMemset(memory, 100, 2, 100), ACL_ERROR_RT_TASK_TIMEOUT, "may still"));
  });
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

TEST(TwoGpus, WithoutPeerAccessThreadsAndTcpWorkAndProcessesAreToldWhatToSet) {
  NEEDS_SIMULATOR("take peer access away");
  const auto works = [](Rank& rank) {
    RunAndVerify({{kAllReduce, 2'000'003}, {kAlltoAll}, {kSendRecv}}, rank);
  };
  RunJob(GpuJob(3, kThreads, {{"SIMULATED_NO_PEERS", "1"}}), works);
  RunJob(GpuJob(3, kProcesses, {{"SIMULATED_NO_PEERS", "1"}, {"HCCLX_TRANSPORT", "tcp"}}), works);
  RunJob(GpuJob(2, kProcesses, {{"SIMULATED_NO_PEERS", "1"}}), [](Rank& rank) {
    const std::string text = FailedAllReduce(rank);
    EXPECT_NE(text.find("set HCCLX_TRANSPORT=tcp"), std::string::npos) << text;
  });
}

}  // namespace
}  // namespace hcclx::test
