// Calls large enough for a sender to copy zero-copy tiles, and for results to bypass the cache.
#include "test/support/checked_call.h"
#include "test/support/forbid.h"
#include "test/support/sanitizers.h"

namespace hcclx::test {
namespace {

using enum Operator;

void TryCopies(const Rank& rank) {
  for (const Operator what : {kBroadcast, kAllGather, kAllGatherV, kScatter, kAlltoAll, kAlltoAllV,
                              kSendRecv, kBatchSendRecv}) {
    uint32_t turn = 0;
    for (const uint64_t on_heap : {kEveryRank, kOddRanks, ~kOddRanks, uint64_t{0}}) {
      ++turn;
      RunAndVerify(
          {{what, 170'001, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM, turn / 2, turn, turn, on_heap}},
          rank);
    }
  }
}

TEST(LargeCopies, RunBetweenEveryKindOfMemory) {
  RunJob({2, Ranks::kProcesses}, TryCopies);
  RunJob({2, Ranks::kThreads}, TryCopies);
  if (!kSanitized) RunJob({3, Ranks::kProcesses}, TryCopies);
}

TEST(LargeCopies, GoOnWhenTheSystemStartsToForbidKernelCopies) {
  if (prctl(PR_GET_SECCOMP) < 0) GTEST_SKIP() << "this system takes no seccomp filter";
  for (const uint32_t forbidden_from : {0, 1}) {
    RunJob({2, Ranks::kProcesses}, [&](Rank& rank) {
      RunAndVerify({{.what = kAllGather, .count = 170'001, .on_heap = kEveryRank}}, rank);
      ASSERT_TRUE(rank.id < forbidden_from || ForbidKernelCopies(/*all_threads=*/true));
      TryCopies(rank);
    });
  }
}

TEST(LargeCopies, ResultsThatOutgrowTheCacheAreRight) {
  if (kSanitized) GTEST_SKIP() << "too slow under a sanitizer";
  RunJob({2, Ranks::kProcesses}, [](Rank& rank) {
    for (const Operator what : {kAllReduce, kBroadcast, kSendRecv}) {
      for (const uint64_t on_heap : {kEveryRank, kOddRanks, uint64_t{0}}) {
        RunAndVerify({{.what = what, .count = (2 << 20) + 5, .on_heap = on_heap}}, rank);
      }
    }
  });
}

}  // namespace
}  // namespace hcclx::test
