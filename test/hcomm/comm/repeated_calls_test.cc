// A call whose shape is known skips most of the work of the first, and must lose no check by that.
#include <unistd.h>

#include <numeric>

#include "test/support/checked_call.h"
#include "test/support/device.h"
#include "test/support/short_names.h"

namespace hcclx::test {
namespace {

using enum Operator;
using enum Ranks;

// Two elements, of which each rank has its own, summed until the call is a repeated one.
struct Sum {
  explicit Sum(const Rank& own_rank) : rank(own_rank) {
    for (int call = 0; call < 3; ++call) Check();
  }

  HcclResult Call(void* from, void* to) const {
    return HcclAllReduce(from, to, 2, kInt, kSum, rank.comm, rank.stream);
  }

  void Check(int32_t* to = nullptr) {
    if (to == nullptr) to = output;
    const auto size = static_cast<int32_t>(rank.size);
    input[0] = ++round + static_cast<int32_t>(rank.id);
    input[1] = -input[0];
    EXPECT_OK(Call(input, to));
    rank.Synchronize();
    EXPECT_EQ(to[0], size * round + size * (size - 1) / 2);
    EXPECT_EQ(to[1], -to[0]);
  }

  const Rank& rank;
  int32_t round = 0;
  int32_t input[3] = {};
  int32_t output[3] = {};
};

// The counts lie on either side of 16 bytes, of a descriptor's payload, and of zero-copy.
TEST(RepeatedCalls, AreRightForEveryOperatorWhoeverIsLate) {
  HOST_DEVICES_ONLY("a GPU runs calls of all these sizes alike");
  for (const uint32_t size : {1, 2, 3}) {
    for (const char* algorithm : {"", "level0:ring"}) {
      Job job = {size, kProcesses};
      if (*algorithm != 0) job.environment["HCCL_ALGO"] = algorithm;
      RunJob(job, [](Rank& rank) {
        uint64_t seed = 0;
        for (const Operator what : {kAllReduce, kReduceScatter, kReduce, kBroadcast, kAllGather,
                                    kScatter, kAlltoAll, kBarrier}) {
          for (const uint64_t count : {1, 3, 4, 5, 24, 25, 511, 512}) {
            for (uint32_t round = 0; round < 6; ++round) {
              CheckedCall call({.what = what,
                                .count = count,
                                .type = count % 2 == 0 ? HCCL_DATA_TYPE_FP32 : kInt,
                                .root = round / 3 % rank.size,
                                .seed = ++seed,
                                .in_place = round % 3 == 2 ? kOddRanks : 0,
                                .on_heap = kEveryRank},
                               rank.comm);
              if (round % 3 > 0 && seed / 2 % rank.size == rank.id) usleep(50);
              EXPECT_OK(call.Enqueue(rank.stream));
              rank.Synchronize();
              EXPECT_TRUE(call.Verify());
            }
          }
        }
      });
    }
  }
}

TEST(RepeatedCalls, DifferByTypeAndReduction) {
  RunJob({2, kProcesses}, [](Rank& rank) {
    uint64_t seed = 0;
    for (int round = 0; round < 3; ++round) {
      for (const HcclDataType type : {kInt, HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_INT8}) {
        for (const HcclReduceOp op : {kSum, HCCL_REDUCE_MAX}) {
          RunAndVerify({{kAllReduce, 3, type, op, 0, ++seed, 0, kEveryRank}}, rank);
        }
      }
    }
  });
}

TEST(RepeatedCalls, OutlastMoreShapesThanAreKeptEvenWhileQueued) {
  HOST_DEVICES_ONLY("thousands of launches would only take time");
  RunJob({2, kProcesses}, [](Rank& rank) {
    constexpr size_t kShapes = 1300;
    std::vector<int32_t> input(kShapes);
    std::iota(input.begin(), input.end(), 7 * rank.id);
    for (const bool queued : {true, false}) {
      std::vector<std::vector<int32_t>> outputs;
      if (queued && rank.id == 1) rank.Barrier();
      for (size_t count = 1; count <= kShapes; ++count) {
        EXPECT_OK(HcclAllReduce(input.data(), outputs.emplace_back(count).data(), count, kInt,
                                queued ? kSum : HCCL_REDUCE_MAX, rank.comm, rank.stream));
        if (!queued) rank.Synchronize();
      }
      if (queued && rank.id == 0) rank.Barrier();
      rank.Synchronize();
      for (const std::vector<int32_t>& output : outputs) {
        EXPECT_EQ(output.back(), (queued ? 2 : 1) * static_cast<int32_t>(output.size() - 1) + 7);
      }
    }
  });
}

TEST(RepeatedCalls, StillCheckTheirBuffers) {
  RunJob({2, kProcesses}, [](Rank& rank) {
    void* block = nullptr;
    EXPECT_OK(aclrtMalloc(&block, 12, ACL_MEM_MALLOC_HUGE_FIRST));
    Sum sum(rank);
    EXPECT_OK(sum.Call(sum.input, block));
    rank.Synchronize();
    EXPECT_TRUE(Refused(sum.Call(nullptr, sum.output), HCCL_E_PTR, "sendBuf"));
    EXPECT_TRUE(Refused(sum.Call(sum.input, nullptr), HCCL_E_PTR, "recvBuf"));
    EXPECT_TRUE(Refused(sum.Call(reinterpret_cast<char*>(sum.input) + 1, sum.output), HCCL_E_PARA,
                        "aligned"));
    EXPECT_TRUE(Refused(sum.Call(sum.input, static_cast<char*>(block) + 8), HCCL_E_PARA,
                        "its allocation has 12"));
    EXPECT_OK(aclrtFree(block));
    EXPECT_TRUE(Refused(sum.Call(sum.input, block), HCCL_E_PARA, "freed"));
    sum.Check();
    sum.Check(sum.input + 1);
  });
}

TEST(RepeatedCalls, StillSeeTheStateOfTheirCommunicatorAndStream) {
  RunJob({2, kProcesses}, [](Rank& rank) {
    Sum sum(rank);
    EXPECT_OK(HcclCommSuspend(rank.comm));
    EXPECT_TRUE(Refused(sum.Call(sum.input, sum.output), HCCL_E_SUSPENDING));
    EXPECT_OK(HcclCommResume(rank.comm));
    for (int call = 0; call < 3; ++call) sum.Check();

    EXPECT_OK(aclrtDestroyStream(rank.stream));
    EXPECT_TRUE(Refused(sum.Call(sum.input, sum.output), HCCL_E_PARA, "destroyed"));
    EXPECT_OK(aclrtCreateStream(&rank.stream));
    sum.Check();

    // Both the stream and the group hold the call back until its input has been written.
    const auto write = [](void* input) { *static_cast<int32_t*>(input) = 21; };
    EXPECT_OK(aclrtLaunchHostFunc(rank.stream, write, sum.input));
    EXPECT_OK(sum.Call(sum.input, sum.output));
    rank.Synchronize();
    EXPECT_EQ(sum.output[0], 42);
    EXPECT_OK(HcclGroupStart());
    EXPECT_OK(sum.Call(sum.input, sum.output));
    sum.input[0] = 5;
    EXPECT_OK(HcclGroupEnd());
    rank.Synchronize();
    EXPECT_EQ(sum.output[0], 10);

    rank.Barrier();
    EXPECT_OK(HcclxCommAbort(rank.comm));
    EXPECT_NE(sum.Call(sum.input, sum.output), HCCL_SUCCESS);
  });
}

TEST(RepeatedCalls, StillCompareSignatures) {
  for (const uint64_t count : {2, 200}) {
    RunJob({2, kProcesses}, [&](Rank& rank) {
      std::vector<int32_t> input(count, 1), output(count);
      const auto call = [&](HcclReduceOp op) {
        EXPECT_OK(
            HcclAllReduce(input.data(), output.data(), count, kInt, op, rank.comm, rank.stream));
      };
      for (const HcclReduceOp op : {kSum, HCCL_REDUCE_MAX, kSum, HCCL_REDUCE_MAX}) call(op);
      rank.Synchronize();
      output[0] = -1;
      // Rank 1 then finds the other's message waiting.
      if (rank.id == 1) rank.Barrier();
      call(rank.id == 0 ? kSum : HCCL_REDUCE_MAX);
      if (rank.id == 0) rank.Barrier();
      EXPECT_TRUE(Refused(aclrtSynchronizeStream(rank.stream), ACL_ERROR_RT_PARAM_INVALID,
                          "disagree on the reduction"));
      EXPECT_EQ(output[0], -1);
      rank.Barrier();
    });
  }
}

}  // namespace
}  // namespace hcclx::test
