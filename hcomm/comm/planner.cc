#include "hcomm/comm/planner.h"

#include "base/log.h"

namespace hcclx::comm {
namespace {

uint64_t SmallestOf(size_t size_class) {
  return size_class < 8 ? size_class : (4 + size_class % 4) << (size_class / 4 - 1);
}

}  // namespace

Algorithm Planner::Decide(Collective collective, size_t size_class, Rounding rounding,
                          config::Determinism determinism) {
  const schedule::Request request = {.collective = collective,
                                     .bytes = SmallestOf(size_class),
                                     .forced = input_.forced[Index(collective)],
                                     .round_once_per_level = rounding == Rounding::kHalf,
                                     .rank_order = determinism == config::Determinism::kStrict,
                                     .inexact = rounding != Rounding::kNone,
                                     .ignore_cores = determinism != config::Determinism::kOff};
  const Algorithm algorithm = schedule::Select(request, input_.topology, input_.machine);
  const bool forced = request.forced != config::Families();
  Log(forced ? LogLevel::kInfo : LogLevel::kDebug,
      forced ? "the nearest algorithm to HCCL_ALGO" : "the algorithm", " at ", request.bytes,
      " bytes is ", NameOf(collective, algorithm), ", for ",
      kOperationTraits[Index(collective)].name, " on rank ", input_.rank);
  std::vector<uint8_t>& choices = choices_[Index(collective)][Index(rounding)][Index(determinism)];
  if (choices.size() <= size_class) choices.resize(size_class + 1, kUndecided);
  choices[size_class] = static_cast<uint8_t>(algorithm);
  return algorithm;
}

executor::Plan& Planner::Build(Collective collective, Algorithm algorithm, uint32_t root) {
  auto& by_root = plans_[Index(collective)][Index(algorithm)];
  if (by_root.size() <= root) by_root.resize(root + 1);
  by_root[root] = std::make_unique<executor::Plan>(
      schedule::BuildSchedule(collective, algorithm, input_.topology, input_.rank, root),
      input_.link_to, input_.slot_bytes);
  return *by_root[root];
}

}  // namespace hcclx::comm
