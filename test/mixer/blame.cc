#include "test/mixer/blame.h"

#include <algorithm>
#include <bit>

namespace hcclx::test::mixer {
namespace {

uint32_t CommsThatMayFail(const Scenario& scenario) {
  if (scenario.may_deadlock()) return UINT32_MAX;
  if (scenario.mismatches()) return 1U << scenario.fault_comm;
  if (scenario.fault == Fault::kNone || scenario.fault == Fault::kShortStop) return 0;
  uint32_t comms = 0;
  for (uint32_t comm = 0; comm < scenario.comms.size(); ++comm) {
    if (std::ranges::count(scenario.comms[comm], scenario.culprit) > 0) comms |= 1U << comm;
  }
  return comms;
}

}  // namespace

std::string BlamingPart(const std::string& text) {
  return text.substr(0, text.find("; after that, "));
}

const char* FindWrongBlame(const Scenario& scenario, const Diagnosis& diagnosis) {
  const auto says = [&](const char* words) {
    return diagnosis.text.find(words) != std::string::npos;
  };
  if ((diagnosis.comms & CommsThatMayFail(scenario)) == 0) return "the fault cannot explain it";
  const bool timed_out = says("HCCL_EXEC_TIMEOUT");
  if (timed_out && !scenario.may_deadlock()) return "it hung until the timeout";

  const uint32_t culprit = 1U << scenario.culprit;
  uint32_t bystanders = diagnosis.named & ~culprit & ~scenario.tied;
  if (scenario.fault == Fault::kExtraCall) {
    // It is as true that the others never made the call, and they may be unable to reach their
    // next.
    if (!says("disagree")) return nullptr;
    bystanders = 0;
  }
  if (timed_out) {
    // A chain of waits names every rank on the way. A call that never left its stream has none.
    if (says("queued behind")) return nullptr;
    bystanders = 0;
  }
  // Two neighbours compare their counts as they leave, and cannot tell which is right.
  if (says("number of collectives") && std::has_single_bit(bystanders)) bystanders = 0;
  // A rank that was given up may hear of it from a peer that has left since.
  if (scenario.fault == Fault::kLongStop && diagnosis.reporter == scenario.culprit) bystanders = 0;

  if ((diagnosis.named & culprit) == 0) return "it does not name the culprit";
  return bystanders == 0 ? nullptr : "it names a rank that did nothing wrong";
}

}  // namespace hcclx::test::mixer
