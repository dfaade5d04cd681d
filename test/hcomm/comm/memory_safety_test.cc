// No mistake about memory, and no limit on it, gives a wrong result.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "hccl/hcclx_fusion.h"
#include "test/support/checked_call.h"
#include "test/support/device.h"
#include "test/support/sanitizers.h"
#include "test/support/short_names.h"

namespace hcclx::test {
namespace {

using enum Ranks;

constexpr size_t kMapping = 2 << 20;

char* Allocate(size_t bytes, int fill = 0) {
  void* data = nullptr;
  EXPECT_OK(aclrtMalloc(&data, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  EXPECT_OK(aclrtMemset(data, bytes, fill, bytes));
  return static_cast<char*>(data);
}

// Two mappings side by side, in a range that has room for a third.
char* MapTwo() {
  const aclrtPhysicalMemProp properties = {ACL_MEM_HANDLE_TYPE_NONE,
                                           ACL_MEM_ALLOCATION_TYPE_PINNED,
                                           ACL_HBM_MEM_HUGE,
                                           {0, ACL_MEM_LOCATION_TYPE_DEVICE}};
  void* range = nullptr;
  EXPECT_OK(aclrtReserveMemAddress(&range, 3 * kMapping, 0, nullptr, 1));
  for (const size_t offset : {size_t{0}, kMapping}) {
    aclrtDrvMemHandle physical = nullptr;
    EXPECT_OK(aclrtMallocPhysical(&physical, kMapping, &properties, 0));
    EXPECT_OK(aclrtMapMem(static_cast<char*>(range) + offset, kMapping, 0, physical, 0));
  }
  return static_cast<char*>(range);
}

TEST(Ranges, EveryOperatorRefusesOneThatLeavesItsAllocation) {
  RunJob({2, kProcesses}, [](Rank& rank) {
    char* small = Allocate(100);
    char* large = Allocate(1000);
    HcclComm comm = rank.comm;
    aclrtStream stream = rank.stream;
    const uint32_t peer = 1 - rank.id;
    const uint64_t counts[] = {2, 2};
    const uint64_t offsets[] = {0, 100};
    const uint64_t packed[] = {0, 2};
    const uint64_t matrix[] = {51, 51, 51, 51};
    HcclSendRecvItem item = {HCCL_RECV, small, 102, kByte, peer};
    const HcclxFusedTensor tensors[] = {{large, large, 8}, {large + 16, small, 102}};
    const std::function<int()> calls[] = {
        [&] { return HcclAllReduce(small, large, 102, kByte, kSum, comm, stream); },
        [&] { return HcclAllReduce(large, small, 102, kByte, kSum, comm, stream); },
        [&] { return HcclReduce(large, small, 102, kByte, kSum, rank.id, comm, stream); },
        [&] { return HcclBroadcast(small, 102, kByte, 0, comm, stream); },
        [&] { return HcclAllGather(large, small, 51, kByte, comm, stream); },
        [&] { return HcclReduceScatter(small, large, 51, kByte, kSum, comm, stream); },
        [&] { return HcclScatter(small, large, 51, kByte, rank.id, comm, stream); },
        [&] { return HcclAlltoAll(small, 51, kByte, large, 51, kByte, comm, stream); },
        [&] { return HcclAlltoAll(large, 51, kByte, small, 51, kByte, comm, stream); },
        [&] { return HcclAllGatherV(large, 2, small, counts, offsets, kByte, comm, stream); },
        [&] {
          return HcclReduceScatterV(small, counts, offsets, large, 2, kByte, kSum, comm, stream);
        },
        [&] {
          return HcclAlltoAllV(large, counts, packed, kByte, small, counts, offsets, kByte, comm,
                               stream);
        },
        [&] { return HcclAlltoAllVC(small, matrix, kByte, large, kByte, comm, stream); },
        [&] { return HcclSend(small, 102, kByte, peer, comm, stream); },
        [&] { return HcclBatchSendRecv(&item, 1, comm, stream); },
        [&] {
          return HcclxFusedAllReduce(tensors, 2, kByte, kSum, large + 500, 500, comm, stream);
        }};
    for (const auto& call : calls) {
      EXPECT_TRUE(Refused(call(), HCCL_E_PARA, "needs 102 bytes, but its allocation has 100"))
          << "call " << &call - calls;
    }
    // A buffer that this rank does not use may be any size.
    EXPECT_OK(HcclReduce(large, rank.id == 0 ? large : small, 500, kByte, kSum, 0, comm, stream));
    EXPECT_OK(HcclAllReduce(small, small, 100, kByte, kSum, comm, stream));
    rank.Synchronize();
  });
}

TEST(Ranges, CopiesAndFillsAreCheckedToo) {
  RunJob({1}, [](Rank& rank) {
    constexpr int kInvalid = ACL_ERROR_RT_PARAM_INVALID;
    constexpr auto kKind = ACL_MEMCPY_DEFAULT;
    char* data = Allocate(100);
    char host[200] = {};
    const std::string text = "needs 91 bytes from offset 10, but its allocation has 100";
    EXPECT_TRUE(Refused(aclrtMemcpy(data + 10, 200, host, 91, kKind), kInvalid, text));
    EXPECT_TRUE(
        Refused(aclrtMemcpyAsync(host, 200, data + 10, 91, kKind, rank.stream), kInvalid, text));
    EXPECT_TRUE(Refused(aclrtMemset(data + 10, 200, 0, 91), kInvalid, text));
    EXPECT_TRUE(Refused(aclrtMemsetAsync(data + 10, 200, 0, 91, rank.stream), kInvalid, text));
    EXPECT_OK(aclrtMemset(data + 10, 90, 0, 90));
    EXPECT_OK(aclrtFree(data));
    const std::string freed =
        "needs 8 bytes, but lies in an allocation of 100 bytes that has been freed";
    EXPECT_TRUE(Refused(aclrtMemcpy(host, 200, data + 10, 8, kKind), kInvalid, freed));
    EXPECT_TRUE(
        Refused(HcclBroadcast(data, 8, kByte, 0, rank.comm, rank.stream), HCCL_E_PARA, freed));

    char* mapped = MapTwo();
    EXPECT_OK(aclrtMemset(mapped, 3 * kMapping, 1, 2 * kMapping));
    EXPECT_TRUE(
        Refused(aclrtMemset(mapped, 3 * kMapping, 1, 2 * kMapping + 1), kInvalid, "has 4194304"));
    EXPECT_TRUE(
        Refused(aclrtMemset(mapped + 2 * kMapping, 8, 1, 8), kInvalid, "not allocated or mapped"));
  });
}

TEST(Free, ABufferInUseLastsUntilItsCallEnds) {
  // The larger size would go straight back to the kernel.
  for (const size_t bytes : {size_t{1000}, size_t{1} << 20, size_t{kSlow ? 3 : 65} << 20}) {
    for (const bool grouped : {false, true}) {
      RunJob({2, kProcesses}, [&](Rank& rank) {
        char* input = Allocate(bytes, 1 + static_cast<int>(rank.id));
        char* output = Allocate(bytes);
        if (rank.id == 1) rank.Barrier();
        EXPECT_OK(grouped ? HcclGroupStart() : HCCL_SUCCESS);
        EXPECT_OK(HcclAllReduce(input, output, bytes, kByte, kSum, rank.comm, rank.stream));
        EXPECT_OK(aclrtFree(input));
        if (rank.id == 0) {
          EXPECT_NE(Allocate(bytes, 40), input);
          rank.Barrier();
        }
        EXPECT_OK(grouped ? HcclGroupEnd() : HCCL_SUCCESS);
        std::vector<char> sum(bytes);
        rank.Synchronize();
        EXPECT_OK(aclrtMemcpy(sum.data(), bytes, output, bytes, ACL_MEMCPY_DEFAULT));
        EXPECT_TRUE(sum == std::vector<char>(bytes, 3));
        if (rank.id == 0 && bytes == 1000 && !OnGpus()) {
          EXPECT_EQ(Allocate(bytes), input) << "the memory never came back";
        }
      });
    }
  }
}

TEST(Free, QueuedCopiesKeepTheirBuffersAndMappings) {
  HOST_DEVICES_ONLY("mappings are host memory");
  RunJob({1}, [](Rank& rank) {
    aclrtEvent gate = nullptr;
    EXPECT_OK(aclrtCreateEventWithFlag(&gate, ACL_EVENT_SYNC));
    EXPECT_OK(aclrtStreamWaitEvent(rank.stream, gate));
    char* source = Allocate(5000, 7);
    char* filled = Allocate(5000);
    char* mapped = MapTwo();
    EXPECT_OK(aclrtMemcpyAsync(mapped + kMapping - 100, 5000, source, 5000, ACL_MEMCPY_DEFAULT,
                               rank.stream));
    EXPECT_OK(aclrtMemsetAsync(filled, 5000, 9, 5000, rank.stream));
    EXPECT_OK(aclrtFree(source));
    EXPECT_OK(aclrtFree(filled));
    const char* later[] = {Allocate(5000, 1), Allocate(5000, 1)};
    EXPECT_TRUE(
        Refused(aclrtUnmapMem(mapped + kMapping), ACL_ERROR_RT_PARAM_INVALID, "queued call"));
    EXPECT_OK(aclrtRecordEvent(gate, nullptr));
    rank.Synchronize();
    EXPECT_EQ(mapped[kMapping + 4899], 7);
    EXPECT_EQ(later[0][4999] + later[1][4999], 2);
    EXPECT_OK(aclrtUnmapMem(mapped + kMapping));
  });
}

TEST(Fork, AChildFaultsOnItsParentsMemory) {
  HOST_DEVICES_ONLY("CUDA has its own rules for fork");
  RunJob({.size = 1, .connects = false}, [](Rank& /*rank*/) {
    void* host = nullptr;
    EXPECT_OK(aclrtMallocHost(&host, 4096));
    for (volatile char* data : {Allocate(4096), static_cast<char*>(host), MapTwo()}) {
      *data = 1;
      const pid_t child = fork();
      if (child == 0) {
        std::signal(SIGSEGV, [](int) { _exit(SIGSEGV); });
        // Its own memory must not take the parent's addresses.
        void* own = nullptr;
        if (aclrtSetDevice(0) != ACL_SUCCESS || aclrtMallocHost(&own, 4096) != ACL_SUCCESS)
          _exit(1);
        if (aclrtMemset(const_cast<char*>(data), 1, 2, 1) != ACL_ERROR_RT_PARAM_INVALID) _exit(2);
        *data = 2;
        _exit(0);
      }
      int status = 0;
      ASSERT_EQ(waitpid(child, &status, 0), child);
      EXPECT_EQ(WEXITSTATUS(status), SIGSEGV);
      EXPECT_EQ(*data, 1);
    }
  });
}

void LimitAddressSpace(rlim_t bytes) {
  const rlimit limit = {bytes, bytes};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &limit), 0);
}

TEST(AddressSpace, SixteenRanksSumWithinFourGiB) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs terabytes of addresses";
  if (kEmulated) GTEST_SKIP() << "QEMU ignores RLIMIT_AS";
  HOST_DEVICES_ONLY("so does CUDA");
  RunJob({.size = 16, .ranks = kProcesses, .connects = false}, [](Rank& rank) {
    LimitAddressSpace(rlim_t{4} << 30);
    const HcclRootInfo info = rank.ShareRootInfo();
    EXPECT_OK(HcclCommInitRootInfo(rank.size, &info, rank.id, &rank.comm));
    RunAndVerify({{Operator::kAllReduce, 1 << 18}}, rank);
  });
}

TEST(AddressSpace, EveryRankLearnsWhoRanOut) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer needs terabytes of addresses";
  if (kEmulated) GTEST_SKIP() << "QEMU ignores RLIMIT_AS";
  HOST_DEVICES_ONLY("so does CUDA");
  // Rank 1 first lacks room for its stream's thread, and then for its links.
  for (const bool has_worker : {false, true}) {
    RunJob({3, kProcesses}, [&](Rank& rank) {
      char* data = Allocate(8 << 20);
      if (has_worker) {
        EXPECT_OK(aclrtLaunchHostFunc(
            rank.stream, [](void*) {}, nullptr));
        rank.Synchronize();
      }
      // So that the service thread has its heap by then.
      EXPECT_OK(HcclxHostBarrier(rank.comm, -1));
      if (rank.id == 1) LimitAddressSpace(1 << 20);
      rank.Barrier();
      const HcclResult queued =
          HcclAllReduce(data, data, 8 << 20, kByte, kSum, rank.comm, rank.stream);
      const int code = queued == HCCL_SUCCESS ? aclrtSynchronizeStream(rank.stream) : queued;
      const std::string text = RecentError();
      // With no worker rank 1 runs out twice, and a peer may hear of either failure first.
      if (text.find("cannot start thread") == std::string::npos) {
        EXPECT_EQ(code, queued == HCCL_SUCCESS ? ACL_ERROR_RT_MEMORY_ALLOCATION : HCCL_E_OOM)
            << text;
      } else {
        EXPECT_FALSE(has_worker) << text;
        EXPECT_EQ(code, queued == HCCL_SUCCESS ? ACL_ERROR_RT_INTERNAL_ERROR : HCCL_E_REMOTE)
            << text;
      }
      EXPECT_NE(text.find("ulimit -v"), std::string::npos) << text;
      EXPECT_TRUE(rank.id == 1 || text.find("rank 1 ") != std::string::npos) << text;
      rank.Barrier();
    });
  }
}

}  // namespace
}  // namespace hcclx::test
