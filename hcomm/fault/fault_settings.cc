#include "hcomm/fault/fault_settings.h"

#include <algorithm>
#include <array>
#include <limits>

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/variable.h"

namespace hcclx::fault {
namespace {

// The hook's own variable, or else the one that all hooks share.
Variable OwnOrShared(const char* own, const char* shared) {
  Variable variable(own);
  return variable ? variable : Variable(shared);
}

absl::StatusOr<OomTrigger> ReadTrigger(const char* count_name, const char* file_name,
                                       const char* mode_name) {
  const Variable count = OwnOrShared(count_name, "NPU_OOM_TRIGGER_COUNT");
  const Variable file = OwnOrShared(file_name, "NPU_OOM_TRIGGER_FILE");
  const std::string mode = OwnOrShared(mode_name, "NPU_OOM_TRIGGER_MODE").Normalized();
  OomTrigger trigger{
      .file = file.text(),
      .repeat = mode == "always" || mode == "repeat" || ParseSwitch(mode).value_or(false),
      .count_variable = count.name(),
      .file_variable = file.name()};
  if (count) {
    HCCLX_ASSIGN_OR_RETURN(
        trigger.count, count.Unsigned(0, std::numeric_limits<int64_t>::max(), "; 0 turns it off"));
  }
  return trigger;
}

std::optional<Fault> ParseFault(absl::string_view text) {
  static constexpr std::array<absl::string_view, 4> kKinds = {"delay", "stall", "kill",
                                                              "disconnect"};
  std::vector<absl::string_view> parts = absl::StrSplit(text, ':');
  const auto* const kind = std::ranges::find(kKinds, parts[0]);
  if (kind == kKinds.end()) return std::nullopt;
  Fault fault = {.kind = static_cast<Fault::Kind>(kind - kKinds.begin()),
                 .text = std::string(text)};
  const bool delays = fault.kind == Fault::Kind::kDelay;
  if (parts.size() != (delays ? 4 : 3)) return std::nullopt;

  const auto field = [&](absl::string_view key, uint64_t low) -> std::optional<uint64_t> {
    for (absl::string_view part : parts) {
      if (!absl::ConsumePrefix(&part, key)) continue;
      if (delays && key == "call=") fault.repeats = absl::ConsumeSuffix(&part, "+");
      return ParseUnsigned(part, low, std::numeric_limits<uint32_t>::max());
    }
    return std::nullopt;
  };
  const auto rank = field("rank=", 0);
  const auto call = field("call=", 1);
  const auto milliseconds = field("ms=", 0);
  if (!rank || !call || (delays && !milliseconds)) return std::nullopt;
  fault.rank = *rank;
  fault.call = *call;
  if (delays) fault.delay = std::chrono::milliseconds(*milliseconds);
  return fault;
}

}  // namespace

absl::StatusOr<OomSettings> ReadOomSettings() {
  OomSettings settings;
  HCCLX_ASSIGN_OR_RETURN(settings.op, ReadTrigger("HCCL_OOM_COUNT", "NPU_OP_OOM_TRIGGER_FILE",
                                                  "NPU_OP_OOM_TRIGGER_MODE"));
  HCCLX_ASSIGN_OR_RETURN(settings.allocator, ReadTrigger("NPU_ALLOCATOR_OOM_TRIGGER_COUNT",
                                                         "NPU_ALLOCATOR_OOM_TRIGGER_FILE",
                                                         "NPU_ALLOCATOR_OOM_TRIGGER_MODE"));
  HCCLX_ASSIGN_OR_RETURN(
      settings.hccl,
      ReadTrigger("HCCL_OOM_TRIGGER_COUNT", "HCCL_OOM_TRIGGER_FILE", "HCCL_OOM_TRIGGER_MODE"));
  return settings;
}

absl::StatusOr<std::vector<Fault>> ReadFaults() {
  const Variable variable("HCCLX_FAULT");
  std::vector<Fault> faults;
  const std::string list = variable.Normalized();
  if (!ParseSwitch(list).value_or(true)) return faults;
  for (absl::string_view item : absl::StrSplit(list, ',', absl::SkipEmpty())) {
    const std::optional<Fault> fault = ParseFault(item);
    if (!fault) {
      return variable.MustBe(
          "a list of kill:rank=R:call=N, stall:rank=R:call=N, disconnect:rank=R:call=N and "
          "delay:rank=R:call=N:ms=T, with commas between them and N from 1");
    }
    faults.push_back(*fault);
  }
  return faults;
}

}  // namespace hcclx::fault
