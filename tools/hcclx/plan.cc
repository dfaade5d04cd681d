#include "tools/hcclx/plan.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "hcomm/bootstrap/rank_table.h"
#include "hcomm/config/settings.h"
#include "hcomm/schedule/selector.h"
#include "hcomm/schedule/verify/checker.h"
#include "hcomm/types/data_type.h"
#include "tools/hcclx/json_output.h"
#include "tools/hcclx/plan_drawing.h"
#include "tools/hcclx/table.h"
#include "transport/link.h"
#include "transport/traits.h"

namespace hcclx {
namespace {

struct NamedCollective {
  const char* name;
  Collective collective;

  bool reduces() const { return kOperationTraits[static_cast<size_t>(collective)].Has(kReduces); }
};

constexpr NamedCollective kOperations[] = {
    {"all_reduce", Collective::kAllReduce}, {"reduce_scatter", Collective::kReduceScatter},
    {"reduce", Collective::kReduce},        {"all_gather", Collective::kAllGather},
    {"broadcast", Collective::kBroadcast},  {"scatter", Collective::kScatter},
    {"alltoall", Collective::kAllToAll}};

struct Candidate {
  Algorithm algorithm;
  const char* name;
  double seconds;
  const char* ruled_out_by;  // Empty for a candidate.
};

// Over the directed pairs of ranks of one level.
struct Traffic {
  uint64_t links = 0;
  double busiest_link = 0;
  double total = 0;
};

struct ScheduleStats {
  schedule::Numerics numerics;
  uint32_t steps = 0;  // Of the busiest rank.
  uint32_t hops = 0;   // The longest chain of messages that wait for each other.
  Traffic inside;
  Traffic between;
};

struct Report {
  schedule::Machine machine;
  std::vector<Candidate> candidates;  // Fastest first.
  Candidate chosen;
  const char* why;
  std::optional<ScheduleStats> stats;
};

// The item that `name_of` gives this name.
template <typename Items, typename Name>
absl::StatusOr<std::ranges::range_value_t<Items>> Find(const char* what, const std::string& name,
                                                       const Items& items, Name name_of) {
  std::vector<std::string> names;
  for (const auto& item : items) {
    if (names.emplace_back(std::invoke(name_of, item)) == name) return item;
  }
  return Error(HCCL_E_PARA, "the ", what, " is ", Quoted(name), "; choose from ",
               absl::StrJoin(names, ", "));
}

absl::StatusOr<HcclDataType> TypeNamed(const std::string& name) {
  std::vector<HcclDataType> types;
  for (int value = 0; value < HCCL_DATA_TYPE_RESERVED; ++value) {
    if (const auto type = static_cast<HcclDataType>(value); SizeOf(type) > 0) types.push_back(type);
  }
  return Find("data type", name, types, [](HcclDataType type) { return NameOf(type); });
}

absl::StatusOr<schedule::Topology> TopologyOf(const PlanOptions& options) {
  if (options.rank_table.empty()) {
    if (options.ranks == 0) return Error(HCCL_E_PARA, "give --ranks or --rank-table");
    if (options.servers > options.ranks) {
      return Error(HCCL_E_PARA, options.servers, " servers need at least as many ranks");
    }
    return schedule::Topology::Even(options.ranks, options.servers);
  }
  HCCLX_ASSIGN_OR_RETURN(const bootstrap::RankTable table,
                         bootstrap::LoadRankTable(options.rank_table, Duration(0)));
  std::vector<uint32_t> labels(table.ranks.size());
  std::ranges::transform(table.ranks, labels.begin(), &bootstrap::RankTable::Rank::server);
  return schedule::Topology(labels);
}

LinkModel Adjusted(LinkModel model, const PlanOptions::Link& link) {
  if (link.latency) model.latency = *link.latency * 1e-6;
  if (link.bandwidth) model.per_byte = 1e-9 / *link.bandwidth;
  return model;
}

// Applies the request's constraints one by one, to see which removes each algorithm.
std::vector<Candidate> ListCandidates(const schedule::Request& request,
                                      const schedule::Topology& topology,
                                      const schedule::Machine& machine) {
  const schedule::Request free = {request.collective, request.bytes};
  schedule::Request strict = free;
  strict.rank_order = request.rank_order;
  schedule::Request forced = strict;
  forced.forced = request.forced;
  std::vector<Candidate> candidates;
  for (const Algorithm algorithm : schedule::Candidates(free, topology)) {
    const auto permits = [&](const schedule::Request& constraints) {
      return std::ranges::count(schedule::Candidates(constraints, topology), algorithm) > 0;
    };
    candidates.push_back(
        {algorithm, NameOf(request.collective, algorithm),
         schedule::EstimateSeconds(request.collective, algorithm, request.bytes, topology, machine),
         permits(request)   ? ""
         : !permits(strict) ? "HCCL_DETERMINISTIC=strict"
         : !permits(forced) ? "HCCL_ALGO"
                            : "half precision"});
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::seconds);
  return candidates;
}

uint32_t LongestChain(const schedule::Simulation& simulation) {
  std::vector<uint32_t> hops(simulation.events.size());
  uint32_t longest = 0;
  for (const uint32_t event : simulation.order) {
    for (const auto& [operand, writer] : simulation.SourcesOf(event)) {
      if (writer == schedule::kNone) continue;
      hops[event] =
          std::max(hops[event], hops[writer] + (operand.space == schedule::Space::kPeer ? 1 : 0));
    }
    longest = std::max(longest, hops[event]);
  }
  return longest;
}

ScheduleStats Measure(const schedule::Simulation& simulation, const schedule::Topology& topology,
                      uint64_t bytes, schedule::Numerics numerics) {
  ScheduleStats stats = {.numerics = numerics, .hops = LongestChain(simulation)};
  const double chunk_bytes = static_cast<double>(bytes) / simulation.chunks;
  for (uint32_t rank = 0; rank < simulation.ranks; ++rank) {
    const uint32_t end = simulation.first_event[rank + 1];
    stats.steps = std::max(stats.steps, end - simulation.first_event[rank]);
    std::vector<uint32_t> chunks_to(simulation.ranks);
    for (uint32_t event = simulation.first_event[rank]; event < end; ++event) {
      for (const schedule::Simulation::Port& port : simulation.DestinationsOf(event)) {
        if (port.operand.space == schedule::Space::kPeer) ++chunks_to[port.operand.index];
      }
    }
    for (uint32_t peer = 0; peer < simulation.ranks; ++peer) {
      if (chunks_to[peer] == 0) continue;
      Traffic& level =
          topology.server_of(peer) == topology.server_of(rank) ? stats.inside : stats.between;
      ++level.links;
      level.busiest_link = std::max(level.busiest_link, chunks_to[peer] * chunk_bytes);
      level.total += chunks_to[peer] * chunk_bytes;
    }
  }
  return stats;
}

std::string FormatBytes(double bytes) {
  static constexpr const char* kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  size_t unit = 0;
  for (; unit + 1 < std::size(kUnits) && bytes >= 1024; ++unit) bytes /= 1024;
  return absl::StrFormat("%.4g %s", bytes, kUnits[unit]);
}

std::string FormatTime(double seconds) {
  if (seconds >= 1) return absl::StrFormat("%.2f s", seconds);
  return seconds >= 1e-3 ? absl::StrFormat("%.2f ms", seconds * 1e3)
                         : absl::StrFormat("%.2f us", seconds * 1e6);
}

void PrintText(const Report& report, const schedule::Topology& topology) {
  absl::PrintF("Algorithm: %s, %s\n\n  %-14s %12s\n", report.chosen.name, report.why, "algorithm",
               "model time");
  for (const Candidate& candidate : report.candidates) {
    absl::PrintF("%c %-14s %12s%s%s\n", candidate.algorithm == report.chosen.algorithm ? '*' : ' ',
                 candidate.name, FormatTime(candidate.seconds),
                 *candidate.ruled_out_by == '\0' ? "" : "  ruled out by ", candidate.ruled_out_by);
  }
  const ScheduleStats stats = report.stats.value_or(ScheduleStats());
  const auto level = [&](const char* name, const LinkModel& model, const Traffic& traffic) {
    absl::PrintF("%s (%s, %.4g GB/s)", name, FormatTime(model.latency), 1e-9 / model.per_byte);
    if (report.stats) {
      absl::PrintF(": %d links, %s on the busiest, %s in all", traffic.links,
                   FormatBytes(traffic.busiest_link), FormatBytes(traffic.total));
    }
    absl::PrintF("\n");
  };
  absl::PrintF("\n");
  level("Inside servers", report.machine.inside, stats.inside);
  if (topology.servers().size() > 1) {
    level("Between servers", report.machine.outside, stats.between);
  }
  if (!report.stats) {
    absl::PrintF("Not proved: the checker takes up to %d ranks.\n", schedule::kMaxSimulatedRanks);
    return;
  }
  absl::PrintF("Steps per tile: %d on the busiest rank; data makes up to %d hops\n", stats.steps,
               stats.hops);
  if (stats.numerics.roundings > 0) {
    absl::PrintF(
        "Roundings of a sum: up to %d%s\n", stats.numerics.roundings,
        stats.numerics.roundings == 1 && stats.numerics.rank_order ? ", in rank order" : "");
  }
  absl::PrintF("Proved: each output holds each contribution once, with no deadlock or race.\n");
}

Json TrafficJson(const Traffic& traffic) {
  const auto whole = [](double bytes) {
    return bytes < 0x1p64 ? Json(static_cast<uint64_t>(std::nearbyint(bytes))) : Json(bytes);
  };
  return {{"links", traffic.links},
          {"busiest_link_bytes", whole(traffic.busiest_link)},
          {"bytes", whole(traffic.total)}};
}

void PrintJson(const Report& report, const schedule::Topology& topology) {
  Json all = {{"version", 1},
              {"ranks", topology.size()},
              {"servers", topology.servers().size()},
              {"algorithm", report.chosen.name},
              {"seconds", SixDigits(report.chosen.seconds)}};
  for (const Candidate& candidate : report.candidates) {
    all["options"].push_back({{"algorithm", candidate.name},
                              {"seconds", SixDigits(candidate.seconds)},
                              {"ruled_out_by", candidate.ruled_out_by}});
  }
  all["proved"] = report.stats.has_value();
  if (const std::optional<ScheduleStats>& stats = report.stats) {
    all.update({{"steps", stats->steps},
                {"hops", stats->hops},
                {"roundings", stats->numerics.roundings},
                {"rank_order", stats->numerics.rank_order},
                {"inside", TrafficJson(stats->inside)},
                {"between", TrafficJson(stats->between)}});
  }
  absl::PrintF("%s\n", ToText(all));
}

absl::StatusOr<Report> Choose(const PlanOptions& options, const NamedCollective& operation,
                              const schedule::Topology& topology) {
  HCCLX_ASSIGN_OR_RETURN(const HcclDataType type, TypeNamed(options.datatype));
  HCCLX_ASSIGN_OR_RETURN(const config::Settings settings, config::ReadSettings());
  const schedule::Request request = {
      .collective = operation.collective,
      .bytes = options.bytes,
      .forced = settings.algo[static_cast<size_t>(operation.collective)],
      .round_once_per_level = operation.reduces() && IsHalfPrecision(type),
      .rank_order = operation.reduces() && settings.determinism == config::Determinism::kStrict,
      .inexact = operation.reduces() && IsFloat(type),
      .ignore_cores = operation.reduces() && settings.determinism > config::Determinism::kOff};
  const schedule::Machine machine = {
      Adjusted(transport::ModelWithinServer(settings.transport), options.inside),
      Adjusted(schedule::NetworkModelFor(2e-6 * options.between.latency.value_or(0)),
               options.between),
      options.ranks_per_core};
  // The flags' ranges let NaN through.
  if (std::isnan(machine.inside.latency + machine.inside.per_byte + machine.outside.latency +
                 machine.outside.per_byte + machine.ranks_per_core)) {
    return Error(HCCL_E_PARA, "latencies, bandwidths and --ranks-per-core must be numbers");
  }
  Report report = {machine, ListCandidates(request, topology, machine)};
  const bool asked = !options.algorithm.empty();
  const std::string name =
      asked ? options.algorithm
            : NameOf(request.collective, schedule::Select(request, topology, machine));
  HCCLX_ASSIGN_OR_RETURN(report.chosen,
                         Find("algorithm", name, report.candidates, &Candidate::name));
  report.why = asked ? "as asked"
               : schedule::Candidates(request, topology).size() > 1
                   ? "the fastest permitted, by the model"
                   : "the only one permitted";
  return report;
}

}  // namespace

absl::StatusOr<int> ShowPlan(const PlanOptions& options) {
  HCCLX_ASSIGN_OR_RETURN(const NamedCollective operation,
                         Find("operation", options.operation, kOperations, &NamedCollective::name));
  HCCLX_ASSIGN_OR_RETURN(const schedule::Topology topology, TopologyOf(options));
  if (options.root >= topology.size()) {
    return Error(HCCL_E_PARA, "--root must be below the ", topology.size(), " ranks");
  }
  if (!options.svg.empty() && topology.size() > kMaxDrawnRanks) {
    return Error(HCCL_E_PARA, "--svg draws up to ", kMaxDrawnRanks, " ranks");
  }
  HCCLX_ASSIGN_OR_RETURN(Report report, Choose(options, operation, topology));
  const std::string title = absl::StrFormat("%s of %s, ranks: %d, servers: %d", operation.name,
                                            FormatBytes(static_cast<double>(options.bytes)),
                                            topology.size(), topology.servers().size());

  if (topology.size() <= schedule::kMaxSimulatedRanks) {
    const auto build = [&](uint32_t rank) {
      return schedule::BuildSchedule(operation.collective, report.chosen.algorithm, topology, rank,
                                     options.root);
    };
    HCCLX_ASSIGN_OR_RETURN(const schedule::Simulation simulation,
                           schedule::Simulate(topology.size(), build, transport::kSlotDepth));
    HCCLX_ASSIGN_OR_RETURN(const schedule::Numerics numerics,
                           schedule::Check(simulation, operation.collective, options.root));
    report.stats = Measure(simulation, topology, options.bytes, numerics);
    if (!options.svg.empty()) {
      HCCLX_RETURN_IF_ERROR(WriteFile(
          options.svg, DrawSchedule(simulation, topology, title + ", by " + report.chosen.name)));
    }
  }
  if (!options.json) absl::PrintF("%s\n", title);
  (options.json ? PrintJson : PrintText)(report, topology);
  return 0;
}

}  // namespace hcclx
