// The memory that the two ends of a dma link share.
#pragma once

#include "transport/dma/mapping.h"
#include "transport/link_connector.h"

namespace hcclx {

class Handshake {
 public:
  Handshake(LinkConnector& connector, const LinkSpec& spec, size_t bytes)
      : connector_(connector), spec_(spec), bytes_(bytes) {}

  // True once both ranks have the memory. The peer's program need not have made any call.
  absl::StatusOr<bool> Poll();

  // Zero-filled at first.
  std::byte* memory() const { return link_.memory->data(); }
  // Null between threads, which need no mapping.
  PeerArena* peer_arena() const { return link_.peer_arena.get(); }

  // Zero for a thread, or for a process that this pid namespace cannot see.
  int peer_pid() const { return link_.peer_pid; }

  // False if that cannot be told.
  bool PeerHasExited() const;

 private:
  LinkConnector& connector_;
  const LinkSpec spec_;
  const size_t bytes_;
  LinkResources link_;
};

}  // namespace hcclx
