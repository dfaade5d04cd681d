// Every operator's results, through the C interface, against an independent reference.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <string_view>

#include "test/support/checked_call.h"
#include "test/support/sanitizers.h"

namespace hcclx::test {
namespace {

using enum Operator;
using enum Ranks;

constexpr const char* kTransports[] = {"dma", "tcp"};

std::string LastAlgorithm(const Rank& rank) {
  const char* name = "";
  EXPECT_OK(HcclxCommGetLastAlgorithm(rank.comm, &name));
  return name;
}

uint64_t BytesSent(const Rank& rank, const char* transport) {
  uint64_t bytes = 0;
  EXPECT_OK(HcclxCommGetBytesSent(rank.comm, transport, &bytes));
  return bytes;
}

// Each operator, on nothing, on less than an element per rank, on an odd count and on many tiles.
// Successive calls differ in root, type, place and kind of memory.
void TryAllShapes(const Rank& rank, const std::vector<Operator>& operators) {
  constexpr uint64_t kChoices[] = {0, kEveryRank, kOddRanks};
  const uint64_t large = (kSlow ? 700'000 : 2'500'000) / 4 + 1;
  uint32_t turn = 0;
  for (const Operator what : operators) {
    const bool whole = what == kAllReduce || what == kReduce || what == kBroadcast;
    const uint64_t per_rank = large / std::max(rank.size, 3U);
    std::vector<Call> calls;
    for (const uint64_t count : {uint64_t{0}, uint64_t{1}, uint64_t{rank.size} - 1, uint64_t{4099},
                                 whole ? large : per_rank}) {
      for (int repeat = 0; repeat < (kSlow || rank.size > 5 ? 1 : 3); ++repeat, ++turn) {
        calls.push_back({what, count, turn % 2 == 0 ? HCCL_DATA_TYPE_FP32 : HCCL_DATA_TYPE_INT32,
                         HCCL_REDUCE_SUM, turn, turn, kChoices[turn % 3],
                         kChoices[Hash(turn, rank.size) % 3]});
      }
    }
    RunAndVerify(calls, rank);
  }
}

std::vector<Operator> AllOperators() {
  std::vector<Operator> operators(kOperators);
  for (int index = 0; index < kOperators; ++index) operators[index] = static_cast<Operator>(index);
  return operators;
}

TEST(Operators, RingAndMeshMatchTheReference) {
  for (const uint32_t size : {1, 2, 3, 5, 8, 16}) {
    if (kSlow && size > 3) break;
    for (const std::string transport : kTransports) {
      for (const bool ring : {true, false}) {
        const Job job = {size,
                         (size % 2 == 0) == ring ? kThreads : kProcesses,
                         {{"HCCLX_TRANSPORT", transport},
                          {"HCCL_ALGO", ring ? "level0:ring" : "level0:fullmesh"}}};
        RunJob(job, [&](Rank& rank) {
          TryAllShapes(rank, {kAllReduce, kReduceScatter});
          if (size == 1) return;
          EXPECT_EQ(LastAlgorithm(rank), ring ? "ring" : "mesh");
          EXPECT_EQ(TransportsUsed(rank.comm), transport);
        });
      }
    }
  }
}

// A one-shot in place overwrites what a peer may still be reading.
TEST(Operators, EverySizeRunsInPlaceOnMemoryThatPeersRead) {
  for (const std::string algo : {"level0:NA", "level0:fullmesh", "level0:H-D_R"}) {
    for (const uint32_t size : {2, 4}) {
      RunJob({size, size == 2 ? kProcesses : kThreads, {{"HCCL_ALGO", algo}}}, [&](Rank& rank) {
        std::set<std::string> used;
        for (uint64_t count = 1; count < (kSlow ? 5000 : 200000); count = 2 * count + 1) {
          RunAndVerify({{.count = count, .in_place = kEveryRank}, {.count = count, .in_place = 1}},
                       rank);
          used.insert(LastAlgorithm(rank));
        }
        if (algo == "level0:fullmesh" && size == 4 && !kSlow) {
          EXPECT_EQ(used, (std::set<std::string>{"mesh-one-shot", "mesh-two-shot"}));
        }
      });
    }
  }
}

TEST(Operators, AllRunOnBothTransports) {
  const auto run = [](const Job& job, const char* transports) {
    RunJob(job, [&](Rank& rank) {
      TryAllShapes(rank, AllOperators());
      EXPECT_EQ(TransportsUsed(rank.comm), transports);
    });
  };
  run({1}, "");
  run({2, kProcesses}, "dma");
  run({3, kThreads}, "dma");
  run({3, kProcesses, {{"HCCLX_TRANSPORT", "tcp"}}}, "tcp");
  if (!kSlow) run({6, kProcesses, {}, /*servers=*/2}, "dma+tcp");
}

// With shared memory or RDMA, a large term arrives in the output, and its sum leaves from there.
TEST(Operators, AllRunOnUcx) {
  if (!HCCLX_HAS_UCX) GTEST_SKIP() << "this build has no UCX";
  const auto run = [](uint32_t size, uint32_t servers, const std::string& algo,
                      const std::vector<Operator>& operators) {
    const char* layers = getenv("TEST_UCX_LAYERS");
    const std::string transport = servers > 1 ? "dma+ucx" : "ucx";
    const Job job = {size,
                     kProcesses,
                     {{"HCCLX_TRANSPORT", transport},
                      {"UCX_TLS", layers == nullptr ? "sm" : layers},
                      {"HCCL_ALGO", algo}},
                     servers};
    RunJob(job, [&](Rank& rank) {
      TryAllShapes(rank, operators);
      EXPECT_EQ(TransportsUsed(rank.comm), transport);
      EXPECT_EQ(BytesSent(rank, "all"), BytesSent(rank, "dma") + BytesSent(rank, "ucx"));
    });
  };
  run(3, 1, "level0:fullmesh", AllOperators());
  run(3, 1, "level0:ring", {kAllReduce, kReduceScatter});
  run(3, 1, "level0:H-D_R", {kAllReduce});
  run(2, 1, "allreduce=exact:mesh-one-shot", {kAllReduce});
  run(4, 2, "level0:fullmesh;level1:fullmesh", {kAllReduce, kReduceScatter, kReduce});
}

TEST(Operators, EveryHierarchyRunsOnUnevenServers) {
  for (const auto& [algo, name] : {std::pair("level0:ring;level1:ring", "ring"),
                                   std::pair("level0:ring;level1:fullmesh", "ring+mesh"),
                                   std::pair("level0:fullmesh;level1:ring", "mesh+ring"),
                                   std::pair("level0:fullmesh;level1:H-D_R", "tree+H-D_R"),
                                   std::pair("allreduce=exact:tree+pairs", "tree+pairs"),
                                   std::pair("level0:H-D_R;level1:H-D_R", "H-D_R")}) {
    const std::string expected = name;
    RunJob({7, kSlow ? kThreads : kProcesses, {{"HCCL_ALGO", algo}}, 3}, [&](Rank& rank) {
      TryAllShapes(rank, {kReduceScatterV, kAllGatherV, kReduce, kBroadcast, kAllReduce});
      EXPECT_EQ(LastAlgorithm(rank), expected);
    });
  }
}

TEST(Operators, EachByteCrossesBetweenServersOnlyAsOftenAsItMust) {
  constexpr uint64_t kBlock = 1 << 19;
  for (const uint32_t servers : {2, 3}) {
    RunJob({6, kThreads, {}, servers}, [&](Rank& rank) {
      const uint64_t once = (servers - 1) * kBlock * rank.size;
      const auto crossing = [&](Operator what, uint64_t bytes) {
        const uint64_t before = BytesSent(rank, "tcp");
        RunAndVerify({{what, bytes / 4}}, rank);
        return rank.Total(BytesSent(rank, "tcp") - before);
      };
      EXPECT_EQ(crossing(kAllReduce, kBlock * rank.size), 2 * once);
      EXPECT_EQ(crossing(kReduceScatter, kBlock), once);
      EXPECT_EQ(crossing(kAllGather, kBlock), once);
      EXPECT_EQ(crossing(kBroadcast, kBlock * rank.size), once);
      EXPECT_GT(BytesSent(rank, "dma"), 0);
    });
  }
}

TEST(Operators, TakeEveryTypeAndReduction) {
  RunJob({3, kProcesses}, [](Rank& rank) {
    uint64_t seed = 0;
    for (const HcclDataType type : kReducibleTypes) {
      std::vector<HcclReduceOp> ops(std::begin(kReductions), std::end(kReductions));
      if (type <= HCCL_DATA_TYPE_INT32 || type == HCCL_DATA_TYPE_UINT64) {
        ops.insert(ops.end(), {HCCLX_REDUCE_BAND, HCCLX_REDUCE_BOR, HCCLX_REDUCE_BXOR});
      }
      for (const HcclReduceOp op : ops) {
        RunAndVerify({{kAllReduce, 3, type, op, 0, ++seed},
                      {kAllReduce, 70001, type, op, 0, ++seed, kEveryRank},
                      {kReduceScatter, 1003, type, op, 0, ++seed}},
                     rank);
      }
    }
    for (const HcclDataType type : {HCCL_DATA_TYPE_HIF8, HCCL_DATA_TYPE_FP8E4M3,
                                    HCCL_DATA_TYPE_FP8E5M2, HCCL_DATA_TYPE_FP8E8M0}) {
      RunAndVerify({{kAllGather, 333, type}, {kAlltoAllV, 333, type}, {kSendRecv, 333, type}},
                   rank);
    }
  });
}

TEST(Operators, TakeBuffersThatOverlapOtherThanInPlace) {
  RunJob({3, kProcesses}, [](Rank& rank) {
    for (const Operator what : AllOperators()) {
      if (what == kBroadcast || what >= kBarrier) continue;
      RunAndVerify({{.what = what, .count = 70'001, .seed = 5, .overlaps = true}}, rank);
    }
  });
}

TEST(Operators, RunOnManyMoreRanksThanCores) {
  RunJob({kSlow ? 9U : 33U}, [](Rank& rank) {
    RunAndVerify(
        {{kAllReduce, 5}, {kAllReduce, 100'003}, {kAlltoAllV, 999}, {kBroadcast}, {kBarrier}},
        rank);
  });
}

TEST(Operators, MessagesWithDifferentTagsPassEachOther) {
  for (const char* transport : kTransports) {
    RunJob({2, kProcesses, {{"HCCLX_TRANSPORT", transport}}}, [&](Rank& rank) {
      constexpr uint32_t kTags[] = {1, 2, 1, 3};
      const auto message = [](uint32_t index) {
        return ExactValues(HCCL_DATA_TYPE_INT64, HCCL_REDUCE_SUM, index, 0, 1 + index % 3 * 50'000);
      };
      std::vector<Bytes> buffers = {message(0), message(1), message(2), message(3)};
      for (const uint32_t index :
           rank.id == 0 ? std::vector{0, 1, 2, 3} : std::vector{3, 0, 2, 1}) {
        Bytes& data = buffers[index];
        if (rank.id == 0) {
          EXPECT_OK(HcclxSend(data.data(), data.size(), HCCL_DATA_TYPE_INT8, 1, kTags[index],
                              rank.comm, rank.stream));
          continue;
        }
        std::ranges::fill(data, std::byte{0});
        EXPECT_OK(HcclxRecv(data.data(), data.size(), HCCL_DATA_TYPE_INT8, 0, kTags[index],
                            rank.comm, rank.stream));
      }
      rank.Synchronize();
      for (uint32_t index = 0; index < 4; ++index) EXPECT_TRUE(buffers[index] == message(index));
      if (rank.id == 0) {
        EXPECT_EQ(TransportsUsed(rank.comm), transport);
      }
    });
  }
}

TEST(Operators, TakeACountBeyondTheLargestInt) {
  if (kSlow) GTEST_SKIP() << "4 GiB is too much under a sanitizer or an emulator";
  RunJob({2, kProcesses}, [](Rank& rank) {
    RunAndVerify({{kAllReduce, (uint64_t{1} << 31) + 12345, HCCL_DATA_TYPE_INT8, HCCL_REDUCE_SUM, 0,
                   0, kEveryRank}},
                 rank);
  });
}

TEST(Streams, AParkedStreamTakesHundredsOfCollectives) {
  RunJob({3, kProcesses}, [](Rank& rank) {
    aclrtEvent gate = nullptr;
    aclrtStream other = nullptr;
    EXPECT_OK(aclrtCreateEventWithFlag(&gate, ACL_EVENT_SYNC));
    EXPECT_OK(aclrtCreateStream(&other));
    EXPECT_OK(aclrtStreamWaitEvent(rank.stream, gate));
    std::vector<CheckedCall> checked_calls;
    for (uint32_t turn = 0; turn < 300; ++turn) {
      const Call call = {static_cast<Operator>(turn % kOperators),
                         1 + turn,
                         HCCL_DATA_TYPE_INT8,
                         HCCL_REDUCE_SUM,
                         turn,
                         turn};
      EXPECT_OK(checked_calls.emplace_back(call, rank.comm).Enqueue(rank.stream));
    }
    rank.Barrier();
    EXPECT_FALSE(checked_calls[0].Verify());
    rank.Barrier();
    EXPECT_OK(aclrtRecordEvent(gate, other));
    rank.Synchronize();
    for (const CheckedCall& checked_call : checked_calls) EXPECT_TRUE(checked_call.Verify());
    EXPECT_OK(aclrtDestroyStream(other));
    EXPECT_OK(aclrtDestroyEvent(gate));
  });
}

// Rank 0 queues before its peer has begun, and then makes no call until its peer has finished.
TEST(Streams, WorkNeitherWaitsForPeersNorNeedsAFurtherCall) {
  for (const char* transport : kTransports) {
    RunJob({2, kProcesses, {{"HCCLX_TRANSPORT", transport}}}, [&](Rank& rank) {
      for (const uint64_t count : {1, 1'000'003}) {
        CheckedCall checked_call({kAllReduce, count}, rank.comm);
        if (rank.id == 1) rank.Barrier();
        EXPECT_OK(checked_call.Enqueue(rank.stream));
        if (rank.id == 1) rank.Synchronize();
        if (rank.id == 0) rank.Barrier();
        rank.Barrier();
        rank.Synchronize();
        EXPECT_TRUE(checked_call.Verify());
      }
      EXPECT_EQ(TransportsUsed(rank.comm), transport);
    });
  }
}

TEST(Streams, ABarrierHoldsUntilTheLastRankArrives) {
  RunJob({5}, [](Rank& rank) {
    for (uint32_t late = 0; late < rank.size; late += 2) {
      if (rank.id != late) {
        EXPECT_OK(HcclBarrier(rank.comm, rank.stream));
        EXPECT_EQ(aclrtSynchronizeStreamWithTimeout(rank.stream, 30),
                  ACL_ERROR_RT_STREAM_SYNC_TIMEOUT);
      }
      rank.Barrier();
      if (rank.id == late) {
        EXPECT_OK(HcclBarrier(rank.comm, rank.stream));
      }
      rank.Synchronize();
    }
  });
}

// Each call takes the last one's result, from another stream.
TEST(Streams, ACommunicatorRunsInIssueOrderAcrossThem) {
  RunJob({3}, [](Rank& rank) {
    aclrtStream streams[] = {rank.stream, nullptr};
    EXPECT_OK(aclrtCreateStream(&streams[1]));
    std::vector<int64_t> values(50'000, rank.id);
    int64_t expected = 1;
    for (uint32_t turn = 0; turn < 30; ++turn, expected *= 3) {
      EXPECT_OK(HcclAllReduce(values.data(), values.data(), values.size(), HCCL_DATA_TYPE_INT64,
                              HCCL_REDUCE_SUM, rank.comm, streams[Hash(turn, rank.id) % 2]));
    }
    for (aclrtStream stream : streams) EXPECT_OK(aclrtSynchronizeStream(stream));
    EXPECT_EQ(std::ranges::count(values, expected), values.size());
    EXPECT_OK(aclrtDestroyStream(streams[1]));
  });
}

Bytes AllReduced(const Rank& rank, HcclDataType type, Bytes values,
                 HcclReduceOp op = HCCL_REDUCE_SUM) {
  EXPECT_OK(HcclAllReduce(values.data(), values.data(), values.size() / BytesPer(type), type, op,
                          rank.comm, rank.stream));
  rank.Synchronize();
  return values;
}

Bytes SumInRankOrder(const Rank& rank, HcclDataType type, size_t count) {
  std::vector<Bytes> inputs(rank.size);
  for (uint32_t id = 0; id < rank.size; ++id) inputs[id] = InexactValues(type, 1, id, count);
  return Reduced(type, HCCL_REDUCE_SUM, inputs);
}

TEST(Numerics, EveryRankAndEveryRepeatGetsTheSameBits) {
  for (const char* algo : {"level0:NA", "level0:ring", "level0:H-D_R"}) {
    for (const uint32_t servers : {1, 2}) {
      RunJob({5, kThreads, {{"HCCL_ALGO", algo}}, servers}, [&](Rank& rank) {
        for (const HcclDataType type : {HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_BFP16}) {
          for (const size_t count : {50, 30'011}) {
            const Bytes input = InexactValues(type, 1, rank.id, count);
            const Bytes sum = AllReduced(rank, type, input);
            EXPECT_TRUE(AllReduced(rank, type, input) == sum);
            const std::string_view bits(reinterpret_cast<const char*>(sum.data()), sum.size());
            EXPECT_TRUE(rank.AllAgree(std::hash<std::string_view>()(bits)));
          }
        }
        if (const std::string family = std::strchr(algo, ':') + 1; servers == 1 && family != "NA") {
          EXPECT_EQ(LastAlgorithm(rank), family);
        }
      });
    }
  }
}

TEST(Numerics, HalfPrecisionIsRoundedOnceOnAServer) {
  RunJob({7}, [](Rank& rank) {
    for (const HcclDataType type : {HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_BFP16}) {
      for (const size_t count : {40, 20'011}) {
        EXPECT_TRUE(AllReduced(rank, type, InexactValues(type, 1, rank.id, count)) ==
                    SumInRankOrder(rank, type, count))
            << count << " by " << LastAlgorithm(rank);
      }
    }
  });
}

TEST(Numerics, StrictModeSumsInRankOrderWhateverTheSizeOrPlacement) {
  const auto body = [](Rank& rank) {
    for (const HcclDataType type :
         {HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_FP64}) {
      Bytes input = InexactValues(type, 1, rank.id, 20'000);
      const Bytes sum = SumInRankOrder(rank, type, 20'000);
      for (const size_t count : {1, 77, 20'000}) {
        const auto last = [&](const Bytes& all) {
          return Bytes(all.end() - static_cast<ptrdiff_t>(count * BytesPer(type)), all.end());
        };
        EXPECT_TRUE(AllReduced(rank, type, last(input)) == last(sum)) << LastAlgorithm(rank);
      }
      Bytes block(sum.size() / rank.size);
      EXPECT_OK(HcclReduceScatter(input.data(), block.data(), 20'000 / rank.size, type,
                                  HCCL_REDUCE_SUM, rank.comm, rank.stream));
      rank.Synchronize();
      EXPECT_TRUE(std::equal(block.begin(), block.end(), &sum[rank.id * block.size()]));
    }
  };
  RunJob({5, kThreads, {{"HCCL_DETERMINISTIC", "strict"}, {"HCCL_ALGO", "level0:ring"}}}, body);
  RunJob({5, kThreads, {{"HCCL_DETERMINISTIC", "strict"}, {"HCCLX_TRANSPORT", "tcp"}}}, body);
  RunJob({5, kProcesses, {{"HCCL_DETERMINISTIC", "strict"}}, 2}, body);
}

TEST(Numerics, MaxAndMinPropagateNanFromAnyRank) {
  RunJob({4, kThreads, {}, 2}, [](Rank& rank) {
    for (const HcclDataType type :
         {HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_BFP16, HCCL_DATA_TYPE_FP32, HCCL_DATA_TYPE_FP64}) {
      const size_t size = BytesPer(type);
      Bytes input(103 * size);
      for (size_t at = 0; at < 103; ++at) {
        Store(type, at % 5 == rank.id ? NAN : rank.id, &input[at * size]);
      }
      for (const HcclReduceOp op : {HCCL_REDUCE_MAX, HCCL_REDUCE_MIN}) {
        const Bytes result = AllReduced(rank, type, input, op);
        for (size_t at = 0; at < 103; ++at) {
          EXPECT_EQ(std::isnan(Load(type, &result[at * size])), at % 5 < 4) << at;
        }
      }
    }
  });
}

Call RandomCall(std::mt19937_64& random, int operators) {
  return {static_cast<Operator>(random() % operators),
          random() % (uint64_t{2} << random() % 17),
          kReducibleTypes[random() % std::size(kReducibleTypes)],
          kReductions[random() % std::size(kReductions)],
          static_cast<uint32_t>(random()),
          random(),
          random() % 2 == 0 ? random() : kEveryRank * (random() % 2),
          random() % 2 == 0 ? random() : 0};
}

// Every rank draws the same numbers. Each picks its own streams.
void PlayRandomRounds(const Rank& rank, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<HcclComm> comms = {rank.comm, nullptr, nullptr};
  for (uint64_t id = 1; id < comms.size(); ++id) {
    std::vector<uint32_t> members(rank.size);
    std::iota(members.begin(), members.end(), 0);
    std::ranges::shuffle(members, random);
    members.resize(2 + random() % (rank.size - 1));
    const size_t own = std::ranges::find(members, rank.id) - members.begin();
    if (own == members.size()) continue;
    HcclCommConfig config;
    HcclCommConfigInit(&config);
    EXPECT_OK(HcclCreateSubCommConfig(&comms[0], members.size(), members.data(), id, own, &config,
                                      &comms[id]));
  }
  std::vector<aclrtStream> streams(3);
  for (aclrtStream& stream : streams) EXPECT_OK(aclrtCreateStream(&stream));

  for (int round = 0; round < (kSlow ? 10 : 40); ++round) {
    const bool grouped = random() % 3 == 0;
    std::vector<CheckedCall> checked_calls;
    EXPECT_OK(grouped ? HcclGroupStart() : HCCL_SUCCESS);
    for (uint64_t left = 1 + random() % 8; left > 0; --left) {
      const Call call = RandomCall(random, grouped ? static_cast<int>(kBarrier) : kOperators);
      HcclComm comm = comms[random() % comms.size()];
      if (comm == nullptr) continue;
      aclrtStream stream = streams[Hash(call.seed, rank.id) % 3];
      EXPECT_OK(checked_calls.emplace_back(call, comm).Enqueue(stream)) << call.ToString();
    }
    EXPECT_OK(grouped ? HcclGroupEnd() : HCCL_SUCCESS);
    for (aclrtStream stream : streams) EXPECT_OK(aclrtSynchronizeStream(stream));
    for (const CheckedCall& checked_call : checked_calls)
      EXPECT_TRUE(checked_call.Verify()) << "round " << round;
  }
  for (aclrtStream stream : streams) EXPECT_OK(aclrtDestroyStream(stream));
  for (size_t id = 1; id < comms.size(); ++id) EXPECT_OK(HcclCommDestroy(comms[id]));
}

// --gtest_shuffle --gtest_repeat=N explores further, and prints each seed.
TEST(Property, RandomSequencesMatchTheReference) {
  const uint64_t base =
      GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() : 0;
  const char* const kAlgos[] = {"level0:NA", "level0:ring", "level0:NA;level1:ring",
                                "level0:H-D_R"};
  for (uint64_t turn = 0; turn < 6; ++turn) {
    const uint64_t seed = Hash(base, turn);
    const Job job = {static_cast<uint32_t>(3 + seed % 4),
                     turn % 2 == 0 ? kThreads : kProcesses,
                     {{"HCCLX_TRANSPORT", turn == 3 ? "tcp" : "auto"},
                      {"HCCL_ALGO", kAlgos[turn < 2 ? 0 : seed / 4 % 4]}},
                     static_cast<uint32_t>(turn < 4 ? 1 : turn - 2)};
    RunJob(job, [&](Rank& rank) { PlayRandomRounds(rank, seed); });
  }
}

}  // namespace
}  // namespace hcclx::test
