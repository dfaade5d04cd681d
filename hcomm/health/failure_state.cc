#include "hcomm/health/failure_state.h"

#include <algorithm>

namespace hcclx::health {

void FailureState::RecordExit(uint32_t rank, const wire::PeerExit& peer_exit,
                              Clock::time_point now) {
  auto known = std::ranges::find(exits, rank, &ExitRecord::rank);
  if (known == exits.end()) {
    exits.push_back({rank, peer_exit, now});
  } else if (peer_exit.kind() > known->peer_exit.kind()) {
    known->peer_exit = peer_exit;
  }
}

const ExitRecord* FailureState::ExitOf(uint32_t rank) const {
  const auto found = std::ranges::find(exits, rank, &ExitRecord::rank);
  return found == exits.end() ? nullptr : &*found;
}

const ExitRecord* FailureState::FirstFailedPeer() const {
  for (const ExitRecord& exited : exits) {
    const wire::PeerExit::Kind kind = exited.peer_exit.kind();
    if (kind == wire::PeerExit::DIED || kind == wire::PeerExit::SILENT) return &exited;
  }
  return nullptr;
}

std::string FailureState::Explain(const ExitRecord& exited) const {
  const wire::PeerExit& peer_exit = exited.peer_exit;
  std::string text = absl::StrCat(namer.Name(exited.rank), " ", DescribeExit(peer_exit));
  if (const wire::Report* report = FindReport(peer_exit.reports(), communicator)) {
    absl::StrAppend(&text, "; ", LastCall(*report));
  }
  if (!peer_exit.last_error().empty())
    absl::StrAppend(&text, "; its last error was: ", peer_exit.last_error());
  const ExitRecord* first = FirstFailedPeer();
  if (first == nullptr || first >= &exited) return text;
  return absl::StrCat(Explain(*first), "; after that, ", text);
}

}  // namespace hcclx::health
