// Boost.Asio's event loop, behind a header that is cheap to include.
#pragma once

#include <functional>
#include <memory>

#include "base/clock.h"

namespace hcclx::transport {

// Post and Stop work from any thread; the rest only from the one that calls Run, or while none
// does.
class Reactor {
 public:
  using Action = std::function<void()>;
  struct Context;  // In asio.h.

  Reactor();
  ~Reactor();

  // Returns after Stop.
  void Run();
  void Stop();
  void Post(Action action);
  void After(Duration delay, Action action);

  Context& context() { return *context_; }

 private:
  const std::unique_ptr<Context> context_;
};

}  // namespace hcclx::transport
