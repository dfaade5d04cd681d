#include "transport/dma/handshake.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>
#include <tuple>
#include <vector>

#include "base/lifetime.h"
#include "transport/device/arena.h"

namespace hcclx {
namespace {

// Threads use one mapping, or ThreadSanitizer could not see them synchronise. The first end to come
// leaves it here, and the second removes it.
struct ThreadMeetings {
  std::mutex mutex;
  std::map<std::tuple<uint64_t, uint16_t, uint32_t, uint32_t>, std::weak_ptr<Mapping>> waiting;
};

// One byte that carries up to two descriptors.
struct Envelope {
  char byte = 0;
  iovec part = {&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(2 * sizeof(int))> control{};
  msghdr message = {.msg_iov = &part,
                    .msg_iovlen = 1,
                    .msg_control = control.data(),
                    .msg_controllen = control.size()};
};

absl::StatusOr<bool> SendFiles(const Fd& socket, std::span<const int> files) {
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_len = CMSG_LEN(files.size_bytes());
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), files.data(), files.size_bytes());
  if (sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) == 1) return true;
  // The kernel limits how many descriptors a user has in flight; peers will take some out.
  if (WouldBlock() || errno == ETOOMANYREFS) return false;
  return SystemError("cannot share memory with the peer");
}

// None if they have not come yet.
absl::StatusOr<std::vector<Fd>> ReceiveFiles(const Fd& socket, size_t expected) {
  Envelope envelope;
  std::vector<Fd> files;
  const ssize_t got = recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC);
  if (got < 0 && WouldBlock()) return files;
  if (got <= 0) return Error(HCCL_E_REMOTE, "the connection was closed");
  if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message)) {
    std::vector<int> raw((header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(raw.data(), CMSG_DATA(header), raw.size() * sizeof(int));
    for (const int fd : raw) files.emplace_back(fd);
  }
  if (files.size() == expected) return files;
  return Error(HCCL_E_SYSCALL, "cannot receive the peer's shared memory; raise ulimit -n");
}

}  // namespace

absl::StatusOr<bool> Handshake::Poll() {
  return spec_.self.process == spec_.peer.process ? MeetThread() : MeetProcess();
}

absl::Status Handshake::CreateMemory() {
  file_ = Fd(memfd_create("hcclx-link", MFD_CLOEXEC));
  if (!file_ || ftruncate(file_.get(), static_cast<off_t>(bytes_)) != 0) {
    return SystemError("cannot create shared memory");
  }
  HCCLX_ASSIGN_OR_RETURN(memory_, Mapping::Of(file_, bytes_));
  return absl::OkStatus();
}

absl::StatusOr<bool> Handshake::MeetThread() {
  const auto [low, high] = std::minmax(spec_.self.rank, spec_.peer.rank);
  const std::tuple key(spec_.communicator, spec_.lane, low, high);
  auto& meetings = ProcessWide<ThreadMeetings>();
  const std::lock_guard lock(meetings.mutex);
  if (memory_) return !meetings.waiting.contains(key);
  if (const auto first = meetings.waiting.find(key); first != meetings.waiting.end()) {
    memory_ = first->second.lock();
    if (!memory_) return Error(HCCL_E_REMOTE, "the peer gave up the link");
    meetings.waiting.erase(first);
    return true;
  }
  HCCLX_RETURN_IF_ERROR(CreateMemory());
  file_ = Fd();
  meetings.waiting.emplace(key, memory_);
  return false;
}

// The dialer sends its arena and the link's memory. The other end answers with its own arena.
absl::StatusOr<bool> Handshake::MeetProcess() {
  if (!socket_) {
    HCCLX_ASSIGN_OR_RETURN(socket_, connector_.Poll(spec_, spec_.peer.local));
    if (!socket_) return false;
    if (spec_.dials()) HCCLX_RETURN_IF_ERROR(CreateMemory());
  }
  if (!peer_arena_ && (sent_ || !spec_.dials())) {
    HCCLX_ASSIGN_OR_RETURN(std::vector<Fd> files, ReceiveFiles(socket_, spec_.dials() ? 1 : 2));
    if (files.empty()) return false;
    if (!spec_.dials()) {
      HCCLX_ASSIGN_OR_RETURN(memory_, Mapping::Of(files[1], bytes_));
    }
    peer_arena_ = PeerArena::Of(spec_.peer.process, std::move(files[0]));
  }
  if (!sent_) {
    HCCLX_ASSIGN_OR_RETURN(const int arena, ArenaFd());
    const std::array<int, 2> files = {arena, file_.get()};
    HCCLX_ASSIGN_OR_RETURN(sent_, SendFiles(socket_, std::span(files).first(file_ ? 2 : 1)));
    if (sent_) file_ = Fd();
  }
  if (!sent_ || !peer_arena_) return false;
  peer_pid_ = PeerCredentials(socket_).pid;
  socket_ = Fd();
  return true;
}

bool Handshake::PeerHasExited() const {
  if (peer_pid_ == 0) return false;
  const Fd process(static_cast<int>(syscall(SYS_pidfd_open, peer_pid_, 0)));
  if (!process) return errno == ESRCH;
  pollfd exit = {.fd = process.get(), .events = POLLIN};
  return poll(&exit, 1, 0) == 1;
}

}  // namespace hcclx
