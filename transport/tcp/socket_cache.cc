#include "transport/tcp/socket_cache.h"

#include <sys/resource.h>

#include <algorithm>
#include <vector>

#include "transport/tcp/link_socket.h"

namespace hcclx::transport {

std::shared_ptr<LinkSocket> SocketCache::Get(const LinkKey& key) {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<LinkSocket>& socket = sockets_[key];
  if (!socket) socket = std::make_shared<LinkSocket>();
  return socket;
}

void SocketCache::Adopt(const LinkKey& key, uint32_t generation, Fd connection) {
  Get(key)->Adopt(generation, std::move(connection));
  Evict(std::get<0>(key));
}

void SocketCache::Remove(const LinkKey& key) {
  const std::lock_guard lock(mutex_);
  sockets_.erase(key);
}

void SocketCache::Forget(uint64_t communicator) {
  const std::lock_guard lock(mutex_);
  std::erase_if(sockets_,
                [&](const auto& entry) { return std::get<0>(entry.first) == communicator; });
}

void SocketCache::Evict(uint64_t communicator) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const uint64_t most = limit.rlim_cur / 2;
  if (!ask_peer_ || LinkSocket::OpenInProcess() <= most) return;

  const std::lock_guard lock(mutex_);
  std::vector<std::pair<uint64_t, LinkKey>> by_use;
  for (const auto& [key, socket] : sockets_) {
    if (std::get<0>(key) != communicator && !socket->closed())
      by_use.emplace_back(socket->last_use(), key);
  }
  std::ranges::sort(by_use);
  for (const auto& [use, key] : by_use) {
    // Further than needed, so that the next few links need no search.
    if (LinkSocket::OpenInProcess() <= most - most / 8) break;
    if (const auto request = sockets_.at(key)->BeginClose()) ask_peer_(key, *request);
  }
}

bool SocketCache::Answer(const LinkKey& key, const CloseRequest& request) {
  const std::lock_guard lock(mutex_);
  const auto socket = sockets_.find(key);
  return socket != sockets_.end() && socket->second->CloseIfDrained(request);
}

void SocketCache::Finish(const LinkKey& key, const CloseRequest& request, bool closed) {
  const std::lock_guard lock(mutex_);
  if (const auto socket = sockets_.find(key); socket != sockets_.end())
    socket->second->EndClose(request.generation, closed);
}

}  // namespace hcclx::transport
