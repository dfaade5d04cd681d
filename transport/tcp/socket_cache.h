// Keeps the sockets of TCP links within half of the limit on descriptors, however many
// communicators there are. Beyond that, those that were used least recently are closed, and connect
// again at their next use.
//
// A socket is open, closing or closed. A closing one moves no bytes, and its peer has been asked to
// close the other end. The peer does so only if each end has read all that the other has written,
// so no byte is lost. Both ends then count one more generation, which tells the next connection
// from late calls for this one.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <tuple>

namespace hcclx::transport {

class LinkSocket;

using LinkKey = std::tuple<uint64_t, uint64_t, uint16_t>;  // Communicator, peer and traffic class.

struct CloseRequest {
  LinkKey key;  // As the end that holds this request has it.
  uint32_t generation;
  // By the end that asks.
  uint64_t sent;
  uint64_t received;
};

// One for each rank of a job. Any thread may call it.
class SocketCache {
 public:
  // Must not wait. It brings the request to the peer's Answer, and the outcome to Finish.
  using AskPeer = std::function<void(const CloseRequest&)>;

  // Before any link opens. Without it no socket is closed.
  void SetAskPeer(AskPeer ask_peer) { ask_peer_ = std::move(ask_peer); }

  // True if this end is closed. Repeatable.
  bool Answer(const CloseRequest& request);
  // `closed` is false if the peer has refused or is lost.
  void Finish(const CloseRequest& request, bool closed);

 private:
  friend class LinkSocket;

  void Add(LinkSocket& socket);
  void Remove(LinkSocket& socket);
  // Spares `communicator`, whose calls may need all its links at once.
  void Evict(uint64_t communicator);

  AskPeer ask_peer_;
  std::mutex mutex_;  // Taken before a socket's lock.
  std::map<LinkKey, LinkSocket*> sockets_;
};

}  // namespace hcclx::transport
