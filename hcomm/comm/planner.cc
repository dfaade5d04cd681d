#include "hcomm/comm/planner.h"

#include "base/log.h"

namespace hcclx {
namespace {

Families ForcedFor(Collective collective, const AlgoChoice& choice) {
  switch (collective) {
    case Collective::kAllReduce:
      return choice.all_reduce;
    case Collective::kReduceScatter:
      return choice.reduce_scatter;
    case Collective::kAllGather:
      return choice.all_gather;
    case Collective::kBroadcast:
      return choice.broadcast;
    case Collective::kReduce:
      return choice.reduce;
    case Collective::kScatter:
    case Collective::kAllToAll:
      break;
  }
  return {};
}

uint64_t SmallestOf(size_t size_class) {
  return size_class < 8 ? size_class : (4 + size_class % 4) << (size_class / 4 - 1);
}

}  // namespace

Algorithm Planner::Decide(Collective collective, size_t size_class, Rounding rounding,
                          Determinism determinism) {
  const Request request = {.collective = collective,
                           .bytes = SmallestOf(size_class),
                           .forced = ForcedFor(collective, site_.forced),
                           .round_once_per_level = rounding == Rounding::kHalf,
                           .rank_order = determinism == Determinism::kStrict,
                           .inexact = rounding != Rounding::kNone,
                           .ignore_cores = determinism != Determinism::kOff};
  const Algorithm algorithm = Select(request, site_.topology, site_.machine);
  if (request.forced != Families()) {
    Log(LogLevel::kInfo, "the nearest algorithm to HCCL_ALGO at ", request.bytes, " bytes is ",
        NameOf(collective, algorithm));
  }
  std::vector<uint8_t>& choices = choices_[Index(collective)][Index(rounding)][Index(determinism)];
  if (choices.size() <= size_class) choices.resize(size_class + 1, kUndecided);
  choices[size_class] = static_cast<uint8_t>(algorithm);
  return algorithm;
}

Plan& Planner::Build(Collective collective, Algorithm algorithm, uint32_t root) {
  auto& by_root = plans_[Index(collective)][Index(algorithm)];
  if (by_root.size() <= root) by_root.resize(root + 1);
  by_root[root] =
      std::make_unique<Plan>(BuildSchedule(collective, algorithm, site_.topology, site_.rank, root),
                             site_.link_to, site_.slot_bytes);
  return *by_root[root];
}

}  // namespace hcclx
