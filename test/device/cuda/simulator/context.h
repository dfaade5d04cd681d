// The simulated driver's contexts and streams, and the calls by which a test controls them.
#pragma once

#include <cuda.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <vector>

struct CUctx_st {
  std::atomic<uint32_t> peers{0};  // A bit for each.
  std::atomic<bool> active{false};
  std::atomic<bool> faulted{false};
  std::atomic<bool> held{false};
  std::mutex mutex;
  std::vector<CUstream> streams;
};

struct CUstream_st {
  // False if it waits for another stream, and must be tried again.
  using Work = std::function<bool()>;

  void Add(Work piece) {
    const std::lock_guard lock(mutex);
    work.push_back(std::move(piece));
  }

  // Runs what can run. True if nothing is left.
  bool Run() {
    const std::lock_guard lock(mutex);
    while (!work.empty() && !held && !context->held && work.front()()) work.pop_front();
    return work.empty();
  }

  // Work runs only when it is asked for a second time.
  bool Query() {
    const std::lock_guard lock(mutex);
    asked = !asked && !work.empty();
    return !asked && Run();
  }

  CUctx_st* const context;
  std::atomic<bool> held{false};
  std::recursive_mutex mutex;
  std::deque<Work> work;
  bool asked = false;
};

namespace hcclx::simulator {

// For calls that cuThreadExchangeStreamCaptureMode calls potentially unsafe. It fails, and spoils
// the capture, if a graph is being captured and the thread's mode is not relaxed.
CUresult CheckCaptureMode();

}  // namespace hcclx::simulator

extern "C" {

// A GPU or a stream that is held runs nothing, as if behind a long kernel.
void SimulatedHoldGpu(int ordinal, bool held);
void SimulatedHoldStream(CUstream stream, bool held);
bool SimulatedGpuHasWork(int ordinal);
}
