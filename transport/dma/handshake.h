// How the two ends of a dma link come to share its memory.
#pragma once

#include <memory>

#include "transport/dma/mapping.h"
#include "transport/link_connector.h"

namespace hcclx {

class Handshake {
 public:
  Handshake(LinkConnector& connector, const LinkSpec& spec, size_t bytes)
      : spec_(spec), bytes_(bytes), connector_(connector) {}

  // True once both ends have taken part.
  absl::StatusOr<bool> Poll();

  // Zero-filled at first.
  std::byte* memory() const { return memory_->data(); }
  // Null between threads, which need no mapping.
  PeerArena* peer_arena() const { return peer_arena_.get(); }

  // Zero for a thread, or for a process that this pid namespace cannot see.
  int peer_pid() const { return peer_pid_; }

  // False if that cannot be told.
  bool PeerHasExited() const;

 private:
  absl::StatusOr<bool> MeetThread();
  absl::StatusOr<bool> MeetProcess();
  absl::Status CreateMemory();

  const LinkSpec spec_;
  const size_t bytes_;
  LinkConnector& connector_;
  Fd socket_;
  Fd file_;
  bool sent_ = false;
  int peer_pid_ = 0;
  std::shared_ptr<Mapping> memory_;
  std::shared_ptr<PeerArena> peer_arena_;
};

}  // namespace hcclx
