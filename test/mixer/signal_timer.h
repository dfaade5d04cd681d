#pragma once

#include <cstdint>

namespace hcclx::test::mixer {

// Sends this process `signal` once it has used this much more CPU time, at whatever instruction it
// has reached. By the wall clock, a rank on a busy machine would nearly always be waiting.
void SignalAfterCpuTime(int signal, uint64_t microseconds);

// Uses up what is left of that time.
void AwaitSignal();

}  // namespace hcclx::test::mixer
