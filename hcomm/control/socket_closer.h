// Carries the requests of a rank's SocketCache to its peers. Used on the service thread alone.
#pragma once

#include "hcomm/control/control_connections.h"

namespace hcclx::control {

class SocketCloser {
 public:
  SocketCloser(Reactor& reactor, ControlConnections& connections, transport::SocketCache& cache);

  bool Answer(uint32_t from, const wire::CloseSocket& request);

 private:
  // Until the peer answers or is lost, since nobody else knows whether it has closed.
  void Ask(const transport::LinkKey& key, const transport::CloseRequest& request);

  Reactor& reactor_;
  ControlConnections& connections_;
  transport::SocketCache& cache_;
};

}  // namespace hcclx::control
