#include "transport/tcp/socket_cache.h"

#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "transport/tcp/link_socket.h"

namespace hcclx::transport {

void SocketCache::Add(LinkSocket& socket) {
  const std::lock_guard lock(mutex_);
  sockets_[socket.key()] = &socket;
}

void SocketCache::Remove(LinkSocket& socket) {
  const std::lock_guard lock(mutex_);
  sockets_.erase(socket.key());
}

void SocketCache::Evict(uint64_t communicator) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const uint64_t most = limit.rlim_cur / 2;
  if (!ask_peer_ || LinkSocket::OpenInProcess() <= most) return;

  const std::lock_guard lock(mutex_);
  std::vector<std::pair<uint64_t, LinkSocket*>> by_use;
  for (const auto& [key, socket] : sockets_) {
    if (std::get<0>(key) != communicator) by_use.emplace_back(socket->last_use(), socket);
  }
  std::ranges::sort(by_use);
  for (const auto& [use, socket] : by_use) {
    // Further than needed, so that the next few links need no search.
    if (LinkSocket::OpenInProcess() <= most - most / 8) break;
    if (const std::optional<CloseRequest> request = socket->BeginClose()) ask_peer_(*request);
  }
}

bool SocketCache::Answer(const CloseRequest& request) {
  const std::lock_guard lock(mutex_);
  const auto socket = sockets_.find(request.key);
  return socket != sockets_.end() && socket->second->CloseIfDrained(request);
}

void SocketCache::Finish(const CloseRequest& request, bool closed) {
  const std::lock_guard lock(mutex_);
  if (const auto socket = sockets_.find(request.key); socket != sockets_.end())
    socket->second->EndClose(request.generation, closed);
}

}  // namespace hcclx::transport
