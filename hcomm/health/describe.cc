#include "hcomm/health/describe.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace hcclx::health {

wire::CallRecord ToRecord(const Call& call) {
  wire::CallRecord record;
  record.set_sequence(call.signature.sequence);
  record.set_count(call.signature.count);
  record.set_root(call.signature.root);
  record.set_operation(call.signature.operation);
  record.set_type(call.signature.type);
  record.set_reduction(call.signature.reduction);
  record.set_algorithm(call.signature.algorithm);
  record.set_peer(call.peer);
  record.set_receives(call.receives);
  record.set_digest(call.signature.digest);
  record.set_label(call.label);
  if (call.label != 0) record.set_label_text(LabelText(call.label));
  return record;
}

Call ToCall(const wire::CallRecord& record) {
  HashLabel(record.label_text());  // So that Describe knows the text.
  return {.signature = {.sequence = record.sequence(),
                        .count = record.count(),
                        .digest = record.digest(),
                        .root = record.root(),
                        .operation = static_cast<uint8_t>(record.operation()),
                        .type = static_cast<uint8_t>(record.type()),
                        .reduction = static_cast<uint8_t>(record.reduction()),
                        .algorithm = static_cast<uint8_t>(record.algorithm())},
          .peer = record.peer(),
          .receives = record.receives(),
          .label = record.label()};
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

std::string RankNamer::Names(std::span<const uint32_t> ranks, size_t unlisted) const {
  const size_t all = ranks.size() + unlisted;
  const size_t named = std::min(ranks.size(), kMostRanksNamed);
  std::string names;
  for (size_t index = 0; index < named; ++index) {
    if (index > 0) names += index + 1 == all ? " and " : ", ";
    names += Name(ranks[index]);
  }
  if (all > named) absl::StrAppend(&names, " and ", all - named, " more");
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
