// A GPU's memory: the library's own, another allocator's, staging buffers, and what has been freed.
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "test/device/cuda/gpu_job.h"

namespace hcclx::test {
namespace {

std::byte* AllocateForeign(size_t bytes) {
  CUdeviceptr memory = 0;
  EXPECT_OK(CUDA(cuMemAlloc)(&memory, bytes));
  return std::bit_cast<std::byte*>(memory);
}

// Unlike aclrtGetMemInfo, this does not have the library return what it has freed.
size_t AvailableInDriver() {
  size_t available = 0, total = 0;
  EXPECT_OK(CUDA(cuMemGetInfo)(&available, &total));
  return available;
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
      for (const size_t count : {5, 300'001, 700'001}) {
        std::byte* const foreign = AllocateForeign(512 + 4 * count);
        SumAndVerify(foreign + 512, count, rank);
        EXPECT_OK(CUDA(cuMemFree)(std::bit_cast<CUdeviceptr>(foreign)));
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
    // The links keep their slots, which are on the GPU from their second call.
    RunAndVerify({{.count = 2 * kMiB}, {.count = 2 * kMiB}}, rank);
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

TEST(Staging, StaysWithinTheBufferSizeAsCallsGrow) {
  NEEDS_SIMULATOR("count one process's memory");
  RunJob(GpuJob(2, kProcesses, {{"HCCL_BUFFSIZE", "8"}}), [](Rank& rank) {
    constexpr size_t kSize = 48 * kMiB;
    std::byte* const data = AllocateForeign(kSize);
    const size_t before = AvailableInDriver();
    for (size_t bytes = 1000; bytes <= kSize; bytes += bytes / 2) {
      // A receiver that comes late lets the root fill all its slots.
      if (rank.id == 1) rank.Barrier();
      EXPECT_OK(HcclBroadcast(data, bytes, HCCL_DATA_TYPE_INT8, 0, rank.comm, rank.stream));
      if (rank.id == 0) {
        EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(rank.stream, bytes < kMiB ? 1 : 20),
                  ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
        rank.Barrier();
      }
      rank.Synchronize();
    }
    // Small allocations share a block of 2 MiB.
    EXPECT_LE(before - AvailableInDriver(), 8 * kMiB + 2 * kMiB);
    EXPECT_TRUE(rank.id == 1 || before - AvailableInDriver() > 2 * kMiB) << "none is on the GPU";
  });
}

// As when PyTorch's allocator has cached all of it.
TEST(Staging, MovesToTheHostIfTheGpuIsFull) {
  NEEDS_SIMULATOR("fill a GPU that others may use");
  for (const Ranks ranks : {kThreads, kProcesses}) {
    for (const char* algorithm : {"allreduce=level0:fullmesh", "allreduce=level0:ring"}) {
      RunJob(GpuJob(2, ranks, {{"HCCL_ALGO", algorithm}}), [](Rank& rank) {
        constexpr size_t kCount = 1'500'001;
        std::byte* const data = AllocateForeign(4 * kCount);
        if (rank.id == 0) AllocateForeign(AvailableInDriver());
        SumAndVerify(data, 100, rank);
        if (rank.id == 1) AllocateForeign(AvailableInDriver());
        SumAndVerify(data, kCount, rank);
      });
    }
  }
}

testing::AssertionResult IsRefusedAsFreed(std::byte* memory, const Rank& rank) {
  const std::string cause = "that has been freed";
  const testing::AssertionResult fill =
      Refused(aclrtMemset(memory, 8, 0, 8), ACL_ERROR_RT_PARAM_INVALID, cause);
  if (!fill) return fill;
  return Refused(HcclBroadcast(memory, 8, HCCL_DATA_TYPE_INT8, 0, rank.comm, rank.stream),
                 HCCL_E_PARA, cause);
}

TEST(FreedMemory, IsRefusedWhetherOrNotTheDriverHasItBack) {
  RunJob(GpuJob(1, kThreads), [](Rank& rank) {
    std::byte* const neighbour = Allocate(100);
    for (const size_t bytes : {size_t{100}, 5 * kMiB}) {
      std::byte* const memory = Allocate(bytes);
      EXPECT_OK(aclrtMemset(memory, bytes, 1, bytes));
      EXPECT_OK(aclrtFree(memory));
      EXPECT_TRUE(IsRefusedAsFreed(memory + bytes - 8, rank)) << bytes;
    }
    EXPECT_OK(aclrtMemset(neighbour, 100, 1, 100));
  });
}

TEST(FreedMemory, IsTheProgramsOnceAnotherAllocatorHasItsAddress) {
  NEEDS_SIMULATOR("say which address comes next");
  RunJob(GpuJob(1, kThreads), [](Rank& rank) {
    std::byte* const on_gpu = Allocate(3 * kMiB);
    EXPECT_OK(aclrtFree(on_gpu));
    EXPECT_TRUE(IsRefusedAsFreed(on_gpu, rank));
    EXPECT_EQ(AllocateForeign(4 * kMiB), on_gpu);
    SumAndVerify(on_gpu, kMiB, rank);

    void* pinned = nullptr;
    EXPECT_OK(aclrtMallocHost(&pinned, 4 * kMiB));
    EXPECT_OK(aclrtFreeHost(pinned));
    EXPECT_TRUE(IsRefusedAsFreed(static_cast<std::byte*>(pinned), rank));
    EXPECT_EQ(mmap(pinned, 4 * kMiB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
              pinned);
    SumAndVerify(static_cast<std::byte*>(pinned), kMiB, rank);
  });
}

TEST(FreedMemory, IsRefusedThoughAPeersMemoryIsOpenAtItsAddress) {
  NEEDS_SIMULATOR("say which address comes next");
  RunJob(GpuJob(2, kProcesses), [](Rank& rank) {
    std::byte* const data = Allocate(5 * kMiB);
    std::byte* const freed = Allocate(5 * kMiB);
    EXPECT_OK(aclrtFree(freed));
    for (int call = 0; call < 2; ++call) {
      EXPECT_OK(HcclBroadcast(data, 100, HCCL_DATA_TYPE_INT8, 0, rank.comm, rank.stream));
      rank.Synchronize();
    }
    unsigned type = 0;
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    void* value = &type;
    EXPECT_OK(CUDA(cuPointerGetAttributes)(1, &name, &value, std::bit_cast<CUdeviceptr>(freed)));
    EXPECT_EQ(type, rank.id == 1 ? CU_MEMORYTYPE_DEVICE : 0);
    EXPECT_TRUE(IsRefusedAsFreed(freed, rank));
  });
}

}  // namespace
}  // namespace hcclx::test
