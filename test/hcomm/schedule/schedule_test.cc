#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "hcomm/schedule/selector.h"
#include "hcomm/schedule/tiles.h"
#include "hcomm/schedule/verify/checker.h"
#include "test/support/sanitizers.h"
#include "transport/link.h"

namespace hcclx::schedule {
namespace {

using enum Algorithm;
using enum Collective;
using Schedules = std::vector<Schedule>;

constexpr Collective kCollectives[] = {kAllReduce, kReduceScatter, kAllGather, kBroadcast,
                                       kReduce,    kScatter,       kAllToAll};
constexpr Collective kReductions[] = {kAllReduce, kReduceScatter, kReduce};
constexpr uint64_t kSizes[] = {0, 8, 4 << 10, 256 << 10, 16 << 20, uint64_t{8} << 30};

Schedules Build(Collective collective, Algorithm algorithm, const Topology& topology,
                uint32_t root = 0) {
  Schedules schedules;
  schedules.reserve(topology.size());
  for (uint32_t rank = 0; rank < topology.size(); ++rank) {
    schedules.push_back(BuildSchedule(collective, algorithm, topology, rank, root));
  }
  return schedules;
}

absl::StatusOr<Numerics> Prove(Collective collective, Schedules schedules, uint32_t root = 0,
                               uint32_t depth = transport::kSlotDepth) {
  const auto take = [&](uint32_t rank) { return std::move(schedules[rank]); };
  HCCLX_ASSIGN_OR_RETURN(const Simulation simulation, Simulate(schedules.size(), take, depth));
  return Check(simulation, collective, root);
}

testing::AssertionResult Fails(const absl::StatusOr<Numerics>& proof, absl::string_view text) {
  if (absl::StrContains(proof.status().message(), text)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the result is " << proof.status();
}

// Steps as written, with nothing joined or removed.
Schedule Raw(std::vector<Step> steps, uint32_t chunks = 1) {
  return {.chunks = chunks, .scratch_slots = 1, .steps = std::move(steps)};
}

// A schedule that finishes with two slots finishes with more, so two is the harder case.
static_assert(transport::kSlotDepth >= 2);
void ProveEveryAlgorithm(const std::vector<uint32_t>& labels, uint32_t root) {
  const Topology topology(labels);
  for (const Collective collective : kCollectives) {
    for (const Algorithm algorithm : Candidates({collective}, topology)) {
      const auto proof = Prove(collective, Build(collective, algorithm, topology, root), root, 2);
      ASSERT_TRUE(proof.ok()) << "collective " << static_cast<int>(collective) << " by "
                              << NameOf(collective, algorithm) << ", root " << root << ", servers "
                              << absl::StrJoin(labels, " ") << ": " << proof.status().message();
    }
  }
}

// Calls `visit` with every way to divide `ranks` among servers.
template <typename Visit>
void ForEachPlacement(uint32_t ranks, Visit visit, std::vector<uint32_t> labels = {0}) {
  if (labels.size() == ranks) return visit(labels);
  const uint32_t servers = std::ranges::max(labels) + 1;
  for (labels.push_back(0); labels.back() <= servers; ++labels.back()) {
    ForEachPlacement(ranks, visit, labels);
  }
}

TEST(Algorithms, HoldForEveryPlacementAndRootOfFewRanks) {
  for (uint32_t ranks = 1; ranks <= (test::kSanitized ? 4 : 6); ++ranks) {
    ForEachPlacement(ranks, [&](const std::vector<uint32_t>& labels) {
      for (uint32_t root = 0; root < ranks && !HasFailure(); ++root) {
        ProveEveryAlgorithm(labels, root);
      }
    });
  }
}

TEST(Algorithms, HoldFromOneToSixtyFourRanks) {
  std::mt19937 random(1);
  for (uint32_t ranks = 1; ranks <= 64 && !HasFailure(); ranks += test::kSanitized ? 21 : 1) {
    const uint32_t servers = 2 + random() % 7;
    std::vector<uint32_t> labels(ranks);
    ProveEveryAlgorithm(labels, random() % ranks);
    for (uint32_t rank = 0; rank < ranks; ++rank) {
      const uint32_t uneven = std::min(random() % (2 * servers), random() % (2 * servers));
      labels[rank] = ranks % 2 == 1   ? uneven
                     : ranks % 4 == 0 ? rank * servers / ranks
                                      : rank % servers;
    }
    ProveEveryAlgorithm(labels, random() % ranks);
  }
}

TEST(Algorithms, HierarchiesSendTheMinimumBetweenServers) {
  const std::vector<std::vector<uint32_t>> placements = {
      {0, 0, 0, 0, 1, 1, 1, 1}, {0, 1, 2, 0, 1, 2, 0, 1, 2}, {0, 1, 1, 1, 1, 1, 2, 2}};
  for (const std::vector<uint32_t>& labels : placements) {
    const Topology topology(labels);
    // In whole buffers.
    const auto crossing = [&](Collective collective, Algorithm algorithm) {
      const Schedules schedules = Build(collective, algorithm, topology, 1);
      double chunks = 0;
      for (uint32_t rank = 0; rank < labels.size(); ++rank) {
        for (const Step& step : schedules[rank].steps) {
          for (const auto [space, peer] : step.destinations) {
            if (space == Space::kPeer && labels[peer] != labels[rank]) ++chunks;
          }
        }
      }
      return chunks / schedules[0].chunks;
    };
    const double others = std::ranges::max(labels);
    for (const Algorithm algorithm : {kRing, kMeshMesh, kMeshRing, kRingMesh}) {
      EXPECT_EQ(crossing(kAllReduce, algorithm), 2 * others);
      EXPECT_EQ(crossing(kReduceScatter, algorithm), others);
      EXPECT_EQ(crossing(kAllGather, algorithm), others);
    }
    EXPECT_EQ(crossing(kBroadcast, kRing), others);
    EXPECT_EQ(crossing(kBroadcast, kTree), others);
    EXPECT_GT(crossing(kAllReduce, kMesh), 2 * others);
  }
}

TEST(Checker, RejectsWrongContributions) {
  const Schedule sender = Raw({{0, {Input(0)}, {Peer(0)}}});
  const auto reduce = [&](std::vector<Step> steps) {
    return Prove(kReduce, {Raw(std::move(steps)), sender});
  };
  EXPECT_TRUE(reduce({{0, {Input(0), Peer(1)}, {Output(0)}}}).ok());
  EXPECT_TRUE(Fails(reduce({{0, {Peer(1)}, {Output(0)}}}), "lacks the contribution of rank 0"));
  EXPECT_TRUE(Fails(reduce({{0, {Input(0), Peer(1), Input(0)}, {Output(0)}}}), "rank 0 twice"));
  EXPECT_TRUE(Fails(reduce({{0, {Input(0), Peer(1)}, {Scratch(0)}}}), "never written"));
  EXPECT_TRUE(Fails(reduce({{0, {Output(0), Peer(1)}, {Output(0)}}}), "holds nothing"));
  EXPECT_TRUE(Fails(reduce({{0, {Input(0), Peer(1)}, {Input(0)}}}), "writes to the input"));
  EXPECT_TRUE(Fails(reduce({{0, {Input(0), Peer(2)}, {Output(0)}}}), "not a peer"));
  EXPECT_TRUE(Fails(reduce({{0, {Input(0)}, {Output(0)}}}), "nothing takes the message"));
  EXPECT_TRUE(Fails(reduce({{0, {Peer(1)}, {Output(0)}}, {0, {Input(0), Output(0)}, {Output(0)}}}),
                    "reads overwritten input"));

  const Topology four = Topology::Even(4, 1);
  EXPECT_TRUE(Fails(Prove(kReduce, Build(kAllReduce, kMesh, four)), "must not be written"));
  EXPECT_TRUE(Fails(Prove(kBroadcast, Build(kBroadcast, kTree, four, 1), 0), "lacks"));
  EXPECT_TRUE(Fails(Prove(kAllToAll, Build(kAllGather, kMesh, four)), "wrongly holds"));
}

// Dropping a step or bending an operand must never go unnoticed.
TEST(Checker, RejectsEveryMutant) {
  const Topology topology(std::vector<uint32_t>{0, 1, 0, 1, 0});
  for (const Collective collective : kCollectives) {
    for (const Algorithm algorithm : AlgorithmsFor(collective)) {
      const Schedules sound = Build(collective, algorithm, topology);
      for (const uint32_t rank : {0, 3}) {
        for (size_t index = 0; index < sound[rank].steps.size(); ++index) {
          std::vector<Schedules> mutants(4, sound);
          std::vector<Step>& steps = mutants[0][rank].steps;
          steps.erase(steps.begin() + static_cast<ptrdiff_t>(index));
          Step& doubled = mutants[1][rank].steps[index];
          doubled.sources.push_back(Input(doubled.chunk));
          ++mutants[2][rank].steps[index].sources.back().index;
          ++mutants[3][rank].steps[index].destinations.back().index;
          for (const Schedules& mutant : mutants) {
            EXPECT_EQ(HcclCodeOf(Prove(collective, mutant).status()), HCCL_E_INTERNAL)
                << NameOf(collective, algorithm) << ", step " << index << " of rank " << rank;
          }
        }
      }
    }
  }
}

TEST(Checker, RejectsSumsThatDifferByRank) {
  Schedules schedules = Build(kAllReduce, kOneShot, Topology::Even(3, 1));
  std::ranges::reverse(schedules[2].steps.back().sources);
  EXPECT_TRUE(Fails(Prove(kAllReduce, schedules), "another order"));
}

TEST(Checker, RejectsEndsThatDisagreeOnTheChunk) {
  const Schedules schedules = {Raw({{1, {Input(1)}, {Peer(1)}}, {0, {Input(0)}, {Peer(1)}}}, 2),
                               Raw({{0, {Peer(0)}, {Output(0)}}, {1, {Peer(0)}, {Output(1)}}}, 2)};
  EXPECT_TRUE(Fails(Prove(kBroadcast, schedules), "sends chunk 1"));
}

TEST(Checker, RejectsDeadlocks) {
  const Schedules ring = Build(kAllReduce, kRing, Topology::Even(4, 1));
  EXPECT_TRUE(Prove(kAllReduce, ring, 0, 2).ok());
  EXPECT_TRUE(Fails(Prove(kAllReduce, ring, 0, 1), "waits to send to rank 1"));

  Schedules listeners = Build(kAllReduce, kOneShot, Topology::Even(2, 1));
  for (Schedule& schedule : listeners) std::ranges::reverse(schedule.steps);
  EXPECT_TRUE(Fails(Prove(kAllReduce, listeners), "step 0 of rank 1 waits to hear from rank 0"));
}

TEST(Checker, RejectsAZeroCopyOneShotInPlace) {
  Schedules schedules = Build(kAllReduce, kOneShot, Topology::Even(3, 1));
  schedules[1].zero_copy_in_place = true;
  EXPECT_TRUE(Fails(Prove(kAllReduce, schedules), "in place, step 2 of rank 1 may overwrite"));
}

TEST(Checker, RejectsOverwritingOutputThatAPeerReads) {
  const Schedules schedules = {Raw({{0, {Input(0)}, {Output(0)}},
                                    {0, {Output(0)}, {Peer(1)}},
                                    {0, {Output(0), Peer(1)}, {Output(0)}}}),
                               Raw({{0, {Input(0)}, {Scratch(0)}},
                                    {0, {Scratch(0)}, {Peer(0)}},
                                    {0, {Peer(0), Scratch(0)}, {Output(0)}}})};
  EXPECT_TRUE(Fails(Prove(kAllReduce, schedules), "may overwrite memory of rank 0"));
}

TEST(Checker, RejectsRepliesThatCannotLandEarly) {
  const Schedule leader = Raw({{0, {Peer(0), Input(0)}, {Output(0), Peer(0)}}});
  const Step send = {0, {Input(0)}, {Peer(1)}, /*invites_reply=*/true};
  const Step store = {0, {Peer(1)}, {Output(0)}};
  const auto prove = [&](std::vector<Step> steps) {
    return Prove(kAllReduce, {Raw(std::move(steps)), leader});
  };
  EXPECT_TRUE(prove({send, store}).ok());
  EXPECT_TRUE(Fails(prove({send, {0, {Input(0)}, {Output(0)}}, store}), "may overwrite"));
  EXPECT_TRUE(Fails(prove({send, {0, {Input(0)}, {Scratch(0)}}, store}), "in place, step 0"));
  EXPECT_TRUE(Fails(prove({send, {0, {Peer(1)}, {Scratch(0)}}, {0, {Scratch(0)}, {Output(0)}}}),
                    "invited reply"));
}

// Only chunk 1's messages order rank 0's write after rank 1's read, and a tile may lack chunk 1.
TEST(Checker, TakesNoOrderFromAnotherChunk) {
  const Schedules racing = {
      Raw({{0, {Input(0)}, {Peer(1)}},
           {0, {Peer(1)}, {Scratch(0)}},
           {1, {Input(1), Peer(1)}, {Output(1)}},
           {0, {Input(0), Scratch(0)}, {Output(0)}}},
          2),
      Raw({{0, {Input(0)}, {Peer(0)}}, {0, {Peer(0)}, {Scratch(0)}}, {1, {Input(1)}, {Peer(0)}}},
          2)};
  EXPECT_TRUE(Fails(Prove(kReduce, racing), "may overwrite"));
}

std::vector<Topology> SomeTopologies() {
  return {Topology::Even(2, 1),  Topology::Even(5, 1),
          Topology::Even(16, 1), Topology::Even(16, 2),
          Topology::Even(6, 6),  Topology(std::vector<uint32_t>{0, 1, 2, 0, 1, 0})};
}

// What the checker finds in the selector's choices, over many requests like this one.
template <typename Visit>
void ForEachNumerics(Request request, Visit visit) {
  for (const Topology& topology : SomeTopologies()) {
    for (const Collective collective : kReductions) {
      request.collective = collective;
      for (const Algorithm algorithm : Candidates(request, topology)) {
        SCOPED_TRACE(NameOf(collective, algorithm));
        visit(topology, Prove(collective, Build(collective, algorithm, topology, 1), 1).value());
      }
    }
  }
}

TEST(Selector, StrictModeSumsInRankOrderAndRoundsOnce) {
  for (const config::Family family : {config::Family::kAuto, config::Family::kRing,
                                      config::Family::kMesh, config::Family::kDoubling}) {
    ForEachNumerics({.forced = {family, family}, .rank_order = true},
                    [](const Topology& /*topology*/, Numerics numerics) {
                      EXPECT_TRUE(numerics.rank_order);
                      EXPECT_EQ(numerics.roundings, 1);
                    });
  }
}

TEST(Selector, HalfPrecisionRoundsOncePerLevel) {
  ForEachNumerics({.round_once_per_level = true}, [](const Topology& topology, Numerics numerics) {
    EXPECT_LE(numerics.roundings, topology.servers().size() > 1 ? 2 : 1);
  });
  const Numerics ring = Prove(kAllReduce, Build(kAllReduce, kRing, Topology::Even(8, 1))).value();
  EXPECT_EQ(ring.roundings, 7);
  EXPECT_FALSE(ring.rank_order);
}

TEST(Selector, ObeysForcedFamilies) {
  const Topology one = Topology::Even(8, 1);
  const Topology four = Topology::Even(16, 4);
  for (const uint64_t bytes : kSizes) {
    const auto select = [&](Collective collective, config::Families forced,
                            const Topology& topology) {
      return Select({collective, bytes, forced, /*round_once_per_level=*/true}, topology, {});
    };
    for (const Collective collective : {kAllReduce, kReduceScatter, kAllGather, kReduce}) {
      EXPECT_EQ(select(collective, {config::Family::kRing}, one), kRing);
      EXPECT_EQ(select(collective, {config::Family::kRing, config::Family::kRing}, four), kRing);
      EXPECT_EQ(select(collective, {config::Family::kMesh, config::Family::kRing}, four),
                kMeshRing);
      EXPECT_EQ(select(collective, {config::Family::kRing, config::Family::kMesh}, four),
                kRingMesh);
      const Algorithm mesh = select(collective, {config::Family::kMesh}, one);
      EXPECT_TRUE(mesh == kMesh || mesh == kOneShot);
    }
    EXPECT_EQ(select(kAllReduce, {config::Family::kDoubling}, one), kDoubling);
    EXPECT_EQ(select(kAllReduce, {config::Family::kMesh, config::Family::kDoubling}, four),
              kTreeDoubling);
    EXPECT_EQ(select(kScatter, {config::Family::kRing, config::Family::kRing}, four), kMesh);
  }
}

TEST(Selector, TakesANamedAlgorithmUnlessItIsRuledOut) {
  const Topology four = Topology::Even(16, 4);
  for (const Algorithm algorithm : AlgorithmsFor(kAllReduce)) {
    EXPECT_EQ(Select({kAllReduce, 1 << 20, {.exact = algorithm}}, four, {}), algorithm);
  }
  EXPECT_NE(Select({kAllGather, 8, {.exact = kTree}}, four, {}), kTree);
  EXPECT_NE(Select({.forced = {.exact = kRing}, .rank_order = true}, four, {}), kRing);
}

TEST(Selector, BetweenFarServersTakesOneHopOrSendsTheMinimum) {
  const auto select = [](uint64_t bytes, double round_trip) {
    return Select({kAllReduce, bytes}, Topology::Even(64, 16),
                  {.outside = NetworkModelFor(round_trip)});
  };
  EXPECT_EQ(select(8, 100e-6), kTreeDoubling);
  EXPECT_EQ(select(8, 4e-3), kTree);
  EXPECT_EQ(select(64 << 10, 4e-3), kMeshMesh);
}

// The sum that an event computes, such as "((0 1) (2 3))".
std::string SumOf(const Simulation& simulation, uint32_t event) {
  std::vector<std::string> terms;
  for (const Simulation::Port& source : simulation.SourcesOf(event)) {
    terms.push_back(source.other == Simulation::kNone ? absl::StrCat(simulation.events[event].rank)
                                                      : SumOf(simulation, source.other));
  }
  return terms.size() == 1 ? terms[0] : absl::StrCat("(", absl::StrJoin(terms, " "), ")");
}

// What ends up in rank 0's chunks of an allreduce.
std::set<std::string> SumsOf(Algorithm algorithm, const Topology& topology) {
  const auto schedule_of = [&](uint32_t rank) {
    return BuildSchedule(kAllReduce, algorithm, topology, rank, 0);
  };
  const Simulation simulation =
      Simulate(topology.size(), schedule_of, transport::kSlotDepth).value();
  std::map<uint32_t, std::string> by_chunk;
  for (uint32_t event = 0; event < simulation.first_event[1]; ++event) {
    for (const Simulation::Port& to : simulation.DestinationsOf(event)) {
      if (to.operand.space == Space::kOutput) by_chunk[to.operand.index] = SumOf(simulation, event);
    }
  }
  std::set<std::string> sums;
  for (const auto& [chunk, sum] : by_chunk) sums.insert(sum);
  return sums;
}

TEST(Selector, NeitherRoundTripsNorIgnoredCoresChangeTheOrderOfASum) {
  int other_algorithms = 0;
  for (const auto& [ranks, servers] : {std::pair(8, 1), {8, 4}, {7, 3}, {5, 5}, {16, 8}}) {
    const Topology topology = Topology::Even(ranks, servers);
    for (uint64_t bytes = 8; bytes < 64 << 20; bytes *= 3) {
      const Request request = {.bytes = bytes, .inexact = true, .ignore_cores = true};
      const Algorithm nominal = Select(request, topology, {});
      for (const auto& [round_trip, ranks_per_core] :
           {std::pair(550e-6, 1.0), {4e-3, 1}, {0, 8}, {4e-3, 4}}) {
        const Algorithm chosen =
            Select(request, topology,
                   {.outside = NetworkModelFor(round_trip), .ranks_per_core = ranks_per_core});
        if (chosen == nominal) continue;
        ++other_algorithms;
        EXPECT_EQ(SumsOf(chosen, topology), SumsOf(nominal, topology))
            << ranks << " ranks on " << servers << " servers, " << bytes << " bytes";
      }
    }
  }
  EXPECT_GT(other_algorithms, 0) << "measurements should still choose among equal orders";
}

TEST(Tiles, FitTheBufferSizeAndGrowWithDistance) {
  for (const size_t ranks : {1, 2, 8, 64, 1024}) {
    for (const uint64_t buffer : {64 << 20, 200 << 20, 1 << 30}) {
      size_t nearer = 0;
      for (const double round_trip : {0.0, 100e-6, 4e-3, 0.1, 1e6}) {
        const size_t tile = TileBytesFor(ranks, /*networked=*/true, round_trip, buffer);
        EXPECT_LE(tile * 10 * (ranks - 1), buffer);
        EXPECT_TRUE(std::has_single_bit(tile) && tile >= std::exchange(nearer, tile));
      }
    }
  }
  EXPECT_EQ(TileBytesFor(64, /*networked=*/true, 100e-6, 200 << 20), 128 << 10);
  EXPECT_EQ(TileBytesFor(8, /*networked=*/true, 4e-3, 200 << 20), 2 << 20);
}

TEST(Selector, NoRankCarriesALargeBroadcastOrReduceForAll) {
  for (const Topology& topology : SomeTopologies()) {
    for (const Collective collective : {kBroadcast, kReduce, kAllReduce}) {
      const Algorithm algorithm = Select({collective, 256 << 20}, topology, {});
      for (const Schedule& schedule : Build(collective, algorithm, topology)) {
        size_t sent = 0;
        size_t received = 0;
        for (const Step& step : schedule.steps) {
          received += std::ranges::count(step.sources, Space::kPeer, &Operand::space);
          sent += std::ranges::count(step.destinations, Space::kPeer, &Operand::space);
        }
        EXPECT_LE(std::max(sent, received), 2.5 * schedule.chunks)
            << "collective " << static_cast<int>(collective) << " by "
            << NameOf(collective, algorithm) << " on " << topology.size() << " ranks, "
            << topology.servers().size() << " servers";
      }
    }
  }
}

TEST(Selector, LargeJobsOverSeveralServersUseAHierarchy) {
  for (const Collective collective : {kAllReduce, kReduceScatter, kAllGather}) {
    for (const uint32_t servers : {2, 16}) {
      const Algorithm algorithm =
          Select({collective, 64 << 20}, Topology::Even(8 * servers, servers), {});
      EXPECT_TRUE(algorithm == kMeshMesh || algorithm == kMeshRing || algorithm == kRingMesh ||
                  algorithm == kRing)
          << NameOf(collective, algorithm);
    }
  }
}

}  // namespace
}  // namespace hcclx::schedule
