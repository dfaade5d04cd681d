// What tells this process and its host from others.
#pragma once

#include <cstdint>
#include <string>

namespace hcclx::bootstrap {

std::string HostName();

// Equal for processes under one kernel, which share its cores.
std::string MachineId();

// Equal for processes that also share a user and a network namespace, and so can use one another's
// abstract Unix sockets. Also equal on machines that were restored from one snapshot.
std::string HostId();

// Random, since pids repeat across containers.
uint64_t ProcessId();

}  // namespace hcclx::bootstrap
