#include "hcomm/control/socket_closer.h"

namespace hcclx::control {
namespace {

constexpr Duration kCloseWithin = std::chrono::seconds(2);
constexpr Duration kCloseAgainAfter = std::chrono::milliseconds(100);

}  // namespace

SocketCloser::SocketCloser(Reactor& reactor, ControlConnections& connections,
                           transport::SocketCache& cache)
    : reactor_(reactor), connections_(connections), cache_(cache) {
  cache_.SetAskPeer([this](const transport::CloseRequest& request) {
    reactor_.Post([this, request] { Ask(request); });
  });
}

void SocketCloser::Ask(const transport::CloseRequest& request) {
  const uint32_t peer = std::get<1>(request.key);
  wire::Query query;
  wire::CloseSocket& close = *query.mutable_close_socket();
  close.set_communicator(std::get<0>(request.key));
  close.set_traffic_class(std::get<2>(request.key));
  close.set_generation(request.generation);
  close.set_sent(request.sent);
  close.set_received(request.received);
  connections_.Ask({&peer, 1}, query, kCloseWithin,
                   [this, request, peer](const ControlConnections::Replies& replies) {
                     if (replies.empty() && !connections_.lost(peer))
                       return reactor_.After(kCloseAgainAfter, [this, request] { Ask(request); });
                     cache_.Finish(request, !replies.empty() && replies.at(peer).socket_closed());
                   });
}

bool SocketCloser::Answer(uint32_t from, const wire::CloseSocket& request) {
  return cache_.Answer({.key = {request.communicator(), from, request.traffic_class()},
                        .generation = request.generation(),
                        .sent = request.sent(),
                        .received = request.received()});
}

}  // namespace hcclx::control
