// Carries out HCCLX_FAULT for one rank.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "hcomm/fault/fault_settings.h"
#include "hcomm/types/call.h"

namespace hcclx::fault {

class FaultInjector {
 public:
  FaultInjector(const std::vector<Fault>& faults, uint32_t job_rank,
                std::function<void()> disconnect);

  bool armed() const { return !faults_.empty(); }

  // How long the call has been held back, or nothing if it may run. Any thread may call it.
  std::optional<Duration> Hold(uint64_t communicator, const Call& call);

 private:
  struct ArmedFault {
    Fault fault;
    // A fault is injected once, in the first communicator to get that far.
    std::optional<uint64_t> communicator;
  };
  struct Arrival {
    uint64_t sequence = 0;
    Clock::time_point at;
  };

  void Inject(const Fault& fault, const Call& call);

  const std::function<void()> disconnect_;
  std::vector<ArmedFault> faults_;
  std::mutex mutex_;
  std::map<uint64_t, Arrival> arrivals_;  // The latest call to be held, by communicator.
  std::optional<Clock::time_point> disconnected_at_;
};

}  // namespace hcclx::fault
