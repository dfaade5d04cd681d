// Boost.Asio's event loop, behind a header that is cheap to include.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/clock.h"

namespace hcclx::transport {

// Post and Stop work from any thread; the rest only from the one that calls Run, or while none
// does.
class Reactor {
 public:
  using Action = std::function<void()>;
  struct Context;  // In asio.h.

  // Of its framed connections, without their handshakes.
  struct Traffic {
    uint64_t messages_sent = 0;
    uint64_t bytes_sent = 0;
    uint64_t messages_received = 0;
    uint64_t bytes_received = 0;

    std::string ToString() const;
  };

  Reactor();
  ~Reactor();

  // Returns after Stop.
  void Run();
  void Stop();
  void Post(Action action);
  void After(Duration delay, Action action);

  Context& context() { return *context_; }
  Traffic& traffic() { return traffic_; }

 private:
  const std::unique_ptr<Context> context_;
  Traffic traffic_;
};

}  // namespace hcclx::transport
