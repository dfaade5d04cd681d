// Resources that are set up on one thread and released on whichever thread finishes last.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>

#include "base/status.h"
#include "hcomm/context/context.h"

namespace hcclx::context {

// The functions run under the manager's lock, so they must not call it.
class ContextManager {
 public:
  // Counted. The first call records this thread's binding, runs `acquire` and keeps `release`; if
  // that fails, nothing is counted. Streams of that context stay valid until `release` has run.
  absl::Status Initialize(const std::function<absl::Status()>& acquire,
                          std::function<absl::Status()> release);

  // The last call runs `release` under the recorded binding. A surplus call does nothing.
  absl::Status Finalize();

  // Acts as the last Finalize, whatever the count.
  absl::Status FinalizeAll();

 private:
  struct Held {
    Held(const std::shared_ptr<Context>& context, std::function<absl::Status()> release)
        : context(context), pin(context), release(std::move(release)) {}

    std::shared_ptr<Context> context;
    ContextPin pin;
    std::function<absl::Status()> release;
    uint64_t count = 1;
  };

  absl::Status Release();

  std::mutex mutex_;
  std::unique_ptr<Held> held_;
};

}  // namespace hcclx::context
