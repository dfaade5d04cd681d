#include "hcomm/control/socket_closer.h"

namespace hcclx::control {
namespace {

constexpr Duration kCloseWithin = std::chrono::seconds(2);
constexpr Duration kCloseAgainAfter = std::chrono::milliseconds(100);

}  // namespace

SocketCloser::SocketCloser(Reactor& reactor, ControlConnections& connections,
                           transport::SocketCache& cache)
    : reactor_(reactor), connections_(connections), cache_(cache) {
  cache_.SetAskPeer([this](const transport::LinkKey& key, const transport::CloseRequest& request) {
    reactor_.Post([this, key, request] { Ask(key, request); });
  });
}

void SocketCloser::Ask(const transport::LinkKey& key, const transport::CloseRequest& request) {
  const uint32_t peer = std::get<1>(key);
  wire::Query query;
  wire::CloseSocket& close = *query.mutable_close_socket();
  close.set_communicator(std::get<0>(key));
  close.set_traffic_class(std::get<2>(key));
  close.set_generation(request.generation);
  close.set_attempt(request.attempt);
  close.set_sent(request.sent);
  close.set_received(request.received);
  connections_.AskOnce(
      peer, query, kCloseWithin, [=, this](const ControlConnections::Replies& replies) {
        if (replies.empty() && !connections_.lost(peer))
          return reactor_.After(kCloseAgainAfter, [=, this] { Ask(key, request); });
        cache_.Finish(key, request, !replies.empty() && replies.at(peer).socket_closed());
      });
}

bool SocketCloser::Answer(uint32_t from, const wire::CloseSocket& request) {
  return cache_.Answer(
      {request.communicator(), from, request.traffic_class()},
      {request.generation(), request.attempt(), request.sent(), request.received()});
}

}  // namespace hcclx::control
