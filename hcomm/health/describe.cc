#include "hcomm/health/describe.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace hcclx::health {

wire::CallRecord ToRecord(const Call& call) {
  wire::CallRecord entry;
  entry.set_sequence(call.signature.sequence);
  entry.set_count(call.signature.count);
  entry.set_root(call.signature.root);
  entry.set_operation(call.signature.operation);
  entry.set_type(call.signature.type);
  entry.set_reduction(call.signature.reduction);
  entry.set_algorithm(call.signature.algorithm);
  entry.set_peer(call.peer);
  entry.set_receives(call.receives);
  entry.set_digest(call.signature.digest);
  entry.set_label(call.label);
  if (call.label != 0) entry.set_label_text(LabelText(call.label));
  return entry;
}

Call ToCall(const wire::CallRecord& entry) {
  HashLabel(entry.label_text());  // So that Describe knows the text.
  return {.signature = {.sequence = entry.sequence(),
                        .count = entry.count(),
                        .digest = entry.digest(),
                        .root = entry.root(),
                        .operation = static_cast<uint8_t>(entry.operation()),
                        .type = static_cast<uint8_t>(entry.type()),
                        .reduction = static_cast<uint8_t>(entry.reduction()),
                        .algorithm = static_cast<uint8_t>(entry.algorithm())},
          .peer = entry.peer(),
          .receives = entry.receives(),
          .label = entry.label()};
}

std::string RankNamer::Name(uint32_t rank) const {
  if (rank >= job_ranks.size()) return absl::StrCat("rank ", rank);
  const bootstrap::Member& member = peer_table.members[job_ranks[rank]];
  std::string name = bootstrap::DescribeRank(rank, member.host_name, member.pid);
  if (job_ranks[rank] != rank) {
    name.insert(name.size() - 1, absl::StrCat(", rank ", job_ranks[rank], " of the job"));
  }
  return name;
}

std::string RankNamer::Names(std::span<const uint32_t> ranks) const {
  constexpr size_t kMostNamed = 8;
  std::string names;
  for (size_t index = 0; index < std::min(ranks.size(), kMostNamed); ++index) {
    if (index > 0) names += index + 1 == ranks.size() ? " and " : ", ";
    names += Name(ranks[index]);
  }
  if (ranks.size() > kMostNamed)
    absl::StrAppend(&names, " and ", ranks.size() - kMostNamed, " more");
  return names;
}

std::string InSeconds(double seconds) {
  return absl::StrFormat("%.*f s", seconds < 10 ? 1 : 0, seconds);
}

std::string DescribeExit(const wire::PeerExit& peer_exit) {
  switch (peer_exit.kind()) {
    case wire::PeerExit::DIED:
      return "died";
    case wire::PeerExit::LEFT:
      return peer_exit.exited() ? "has exited" : "has destroyed the communicator";
    case wire::PeerExit::SILENT:
      return absl::StrCat("is stopped or cut off: it was silent for ",
                          InSeconds(peer_exit.seconds()), " (HCCLX_HEARTBEAT_TIMEOUT)");
    default:
      return "has exited or died";
  }
}

std::string LastCall(const wire::Report& report) {
  if (!report.has_last()) return "it has made no call";
  return absl::StrCat("its last call was ", Describe(ToCall(report.last())));
}

std::string DescribeWait(const wire::Wait& wait) {
  constexpr int kShownAtEachEnd = 3;
  const int hops = wait.chain_size();
  std::string text;
  for (int hop = 0; hop < hops; ++hop) {
    if (hop < kShownAtEachEnd || hop >= hops - kShownAtEachEnd) {
      text += wait.chain(hop).text();
    } else if (hop == kShownAtEachEnd) {
      absl::StrAppend(&text, hops - 2 * kShownAtEachEnd, " more waits lead to where ");
    }
  }
  return text;
}

const wire::Report* FindReport(const google::protobuf::RepeatedPtrField<wire::Report>& reports,
                               uint64_t communicator) {
  for (const wire::Report& report : reports) {
    if (report.communicator() == communicator) return &report;
  }
  return nullptr;
}

}  // namespace hcclx::health
