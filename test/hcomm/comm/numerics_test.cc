// What decides the bits of a sum, and what must not.
#include <algorithm>
#include <array>
#include <cfenv>
#include <fstream>

#include "test/support/checked_call.h"
#include "test/support/device.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace hcclx::test {
namespace {

using enum Ranks;

void FlushSubnormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | 0x8040);
#else
  asm volatile("msr fpcr, %0" : : "r"(uint64_t{1} << 24));
#endif
}

TEST(Numerics, TheFloatingPointModeChangesNoBit) {
  HOST_DEVICES_ONLY("a GPU has no such mode");
  RunJob({2, kProcesses}, [](Rank& rank) {
    for (const HcclDataType type :
         {HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_BFP16, HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_FP64}) {
      for (const size_t count : {50, 50'000}) {
        std::vector<Bytes> inputs = {InexactValues(type, 1, 0, count),
                                     InexactValues(type, 1, 1, count)};
        // The smallest subnormal, in either half.
        for (Bytes& input : inputs) {
          for (const size_t at : {size_t{0}, input.size() - BytesPer(type)}) {
            std::fill_n(&input[at], BytesPer(type), std::byte{0});
            input[at] = std::byte{1};
          }
        }
        const Bytes expected = Reduced(type, HCCL_REDUCE_SUM, inputs);
        Bytes sum(expected.size());
        std::fenv_t own;
        std::fegetenv(&own);
        FlushSubnormals();
        std::fesetround(rank.id == 0 ? FE_UPWARD : FE_TOWARDZERO);
        EXPECT_OK(HcclAllReduce(inputs[rank.id].data(), sum.data(), count, type, HCCL_REDUCE_SUM,
                                rank.comm, rank.stream));
        rank.Synchronize();
        EXPECT_EQ(std::fegetround(), rank.id == 0 ? FE_UPWARD : FE_TOWARDZERO);
        std::fesetenv(&own);
        EXPECT_TRUE(sum == expected) << "type " << type << ", count " << count;
      }
    }
  });
}

HcclComm SplitAll(Rank& rank, uint64_t id, HcclCommConfig config) {
  uint32_t members[] = {0, 1, 2};
  HcclComm sub = nullptr;
  EXPECT_OK(HcclCreateSubCommConfig(&rank.comm, rank.size, members, id, rank.id, &config, &sub));
  return sub;
}

TEST(Config, AnExplicitDeterminismOutlastsSetConfigAndReachesSubCommunicators) {
  RunJob({3, kProcesses, {{"HCCL_ALGO", "level0:ring"}}, 1, false}, [](Rank& rank) {
    const auto sums_in_rank_order = [&](HcclComm comm) {
      std::vector<float> sum(10'000, std::array{-1e8F, 1e8F, 1.0F}[rank.id]);
      EXPECT_OK(HcclAllReduce(sum.data(), sum.data(), sum.size(), HCCL_DATA_TYPE_FP32,
                              HCCL_REDUCE_SUM, comm, rank.stream));
      rank.Synchronize();
      return std::ranges::count(sum, 1) == 10'000;
    };
    HcclCommConfig unset;
    HcclCommConfigInit(&unset);
    HcclCommConfig strict = unset, off = unset;
    strict.hcclDeterministic = 2;
    off.hcclDeterministic = 0;
    const HcclRootInfo info = rank.ShareRootInfo();
    EXPECT_OK(HcclCommInitRootInfoConfig(3, &info, rank.id, &strict, &rank.comm));
    uint64_t id = 0;
    for (const int32_t process_wide : {0, 2}) {
      EXPECT_OK(HcclSetConfig(HCCL_DETERMINISTIC, {process_wide}));
      EXPECT_TRUE(sums_in_rank_order(rank.comm));
      EXPECT_TRUE(sums_in_rank_order(SplitAll(rank, ++id, unset)));
      EXPECT_TRUE(sums_in_rank_order(SplitAll(rank, ++id, strict)));
      EXPECT_FALSE(sums_in_rank_order(SplitAll(rank, ++id, off)));
    }
    rank.Barrier();
  });
}

uint64_t LinkMappingBytes() {
  std::ifstream maps("/proc/self/maps");
  uint64_t bytes = 0;
  for (std::string line; std::getline(maps, line);) {
    if (line.find("hcclx-link") == std::string::npos) continue;
    bytes +=
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
  }
  return bytes;
}

TEST(Config, ASubCommunicatorKeepsToItsOwnBufferSize) {
  HOST_DEVICES_ONLY("a GPU's slots are not in the link's mapping");
  RunJob({3, kProcesses}, [](Rank& rank) {
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    config.hcclBufferSize = 1;
    RunAndVerify({{Operator::kAlltoAll, 300'000}}, SplitAll(rank, 1, config), rank.stream);
    const uint64_t small = LinkMappingBytes();
    EXPECT_LE(small, 1 << 20);
    rank.Barrier();  // A peer's next call opens links at both ends.
    RunAndVerify({{Operator::kAlltoAll, 300'000}}, rank);
    EXPECT_GT(LinkMappingBytes() - small, 1 << 20);
    rank.Barrier();
  });
}

}  // namespace
}  // namespace hcclx::test
