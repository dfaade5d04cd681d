// Keeps the sockets of TCP links within half of the limit on descriptors, however many
// communicators there are. Beyond that, those that were used least recently are closed, and connect
// again at their next use.
//
// A socket is open, closing or closed. A closing one moves no bytes, and its peer has been asked to
// close the other end. Each end first sets aside what has arrived unread. The peer closes only if
// each then has all that the other has written, so no byte is lost. Both ends count one more
// generation, which tells the next connection from late calls for this one.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>

#include "base/fd.h"

namespace hcclx::transport {

class LinkSocket;

using LinkKey = std::tuple<uint64_t, uint64_t, uint16_t>;  // Communicator, peer and traffic class.

struct CloseRequest {
  uint32_t generation;
  // These are of the end that asks.
  uint64_t attempt;
  uint64_t sent;
  uint64_t received;
};

// One for each rank of a job. Any thread may call it.
class SocketCache {
 public:
  // Must not wait. It brings the request to the peer's Answer, and the outcome to Finish.
  using AskPeer = std::function<void(const LinkKey&, const CloseRequest&)>;

  // Before any link opens. Without it no socket is closed.
  void SetAskPeer(AskPeer ask_peer) { ask_peer_ = std::move(ask_peer); }

  // Whichever comes first, the link or its connection, makes the socket.
  std::shared_ptr<LinkSocket> Get(const LinkKey& key);
  void Adopt(const LinkKey& key, uint32_t generation, Fd connection);
  void Remove(const LinkKey& key);
  void Forget(uint64_t communicator);

  // True if this end is closed. A repeated request gets the same answer.
  bool Answer(const LinkKey& key, const CloseRequest& request);
  // `closed` is false if the peer has refused or is lost.
  void Finish(const LinkKey& key, const CloseRequest& request, bool closed);

 private:
  // Spares `communicator`, whose calls may need all its links at once.
  void Evict(uint64_t communicator);

  AskPeer ask_peer_;
  std::mutex mutex_;  // Taken before a socket's lock.
  std::map<LinkKey, std::shared_ptr<LinkSocket>> sockets_;
};

}  // namespace hcclx::transport
