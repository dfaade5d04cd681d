#include "hcomm/fault/fault_injector.h"

#include <unistd.h>

#include <csignal>

#include "base/log.h"

namespace hcclx::fault {

FaultInjector::FaultInjector(const std::vector<Fault>& faults, uint32_t job_rank,
                             std::function<void()> disconnect)
    : disconnect_(std::move(disconnect)) {
  for (const Fault& fault : faults) {
    if (fault.rank == job_rank) faults_.push_back({fault});
  }
}

std::optional<Duration> FaultInjector::Hold(uint64_t communicator, const Call& call) {
  if (!armed()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  const uint64_t sequence = call.signature.sequence;
  std::optional<Duration> held;
  for (ArmedFault& entry : faults_) {
    const Fault& fault = entry.fault;
    if (sequence < fault.call || (sequence > fault.call && !fault.repeats)) continue;
    if (!entry.communicator) {
      entry.communicator = communicator;
      Inject(fault, call);
    }
    if (entry.communicator != communicator) continue;
    Arrival& arrival = arrivals_[communicator];
    if (sequence > arrival.sequence) arrival = {sequence, now};
    if (now - arrival.at < fault.delay) held = now - arrival.at;
  }
  return disconnected_at_ ? now - *disconnected_at_ : held;
}

void FaultInjector::Inject(const Fault& fault, const Call& call) {
  Log(LogLevel::kAlways, "HCCLX_FAULT injects ", fault.text, " at ", Describe(call));
  if (fault.kind == Fault::Kind::kKill) kill(getpid(), SIGKILL);
  if (fault.kind == Fault::Kind::kDisconnect) {
    disconnected_at_ = Clock::now();
    disconnect_();
  }
}

}  // namespace hcclx::fault
