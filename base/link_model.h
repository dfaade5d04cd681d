// What a message costs. Transports state it, and the cost model of schedules uses it.
#pragma once

namespace hcclx::inline base {

// In seconds.
struct LinkModel {
  double latency;      // From a send until the peer can see it.
  double per_message;  // A rank's own time to send or to receive one.
  double per_byte;     // Likewise. Less in shared memory, while the data fits the caches.
  bool networked = false;
  double per_flow_byte = 0;  // What one connection takes by itself, whatever the others do.
};

inline constexpr LinkModel kSharedMemoryModel = {0.1e-6, 0.1e-6, 0.025e-9};
inline constexpr LinkModel kNetworkModel = {4e-6, 2e-6, 0.125e-9, true};

}  // namespace hcclx::inline base
