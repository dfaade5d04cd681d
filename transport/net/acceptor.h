// Accepts connections, and lets through only those that prove the job's secret.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/net/reactor.h"
#include "transport/net/socket.h"

namespace hcclx::transport {

struct AccessPolicy {
  Secret secret{};
  std::optional<std::vector<std::string>> whitelist;  // IP literals; applies to TCP.
};

// Lives on its reactor's thread.
class Acceptor {
 public:
  using Admit = std::function<void(const Hello&, Fd)>;

  // The process has no descriptor left for connections, and unauthenticated callers do not hold
  // them.
  using OnExhausted = std::function<void(const absl::Status&)>;

  Acceptor(Reactor& reactor, AccessPolicy policy, Admit admit, OnExhausted on_exhausted);
  ~Acceptor();

  void Serve(Fd listener);

 private:
  struct State;
  const std::shared_ptr<State> state_;  // Its coroutines keep it alive.
};

}  // namespace hcclx::transport
