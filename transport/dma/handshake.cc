#include "transport/dma/handshake.h"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>

namespace hcclx {

absl::StatusOr<bool> Handshake::Poll() {
  HCCLX_ASSIGN_OR_RETURN(std::optional<LinkResources> link, connector_.Poll(spec_, bytes_));
  if (link) link_ = *std::move(link);
  return link_.memory != nullptr;
}

bool Handshake::PeerHasExited() const {
  if (peer_pid() == 0) return false;
  const Fd process = Fd::Open([&] { return syscall(SYS_pidfd_open, peer_pid(), 0); });
  if (!process) return errno == ESRCH;
  pollfd exit = {.fd = process.get(), .events = POLLIN};
  return poll(&exit, 1, 0) == 1;
}

}  // namespace hcclx
