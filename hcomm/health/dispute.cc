#include "hcomm/health/dispute.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "hcomm/schedule/algorithms.h"

namespace hcclx {
namespace {

struct Camp {
  Call call;
  std::vector<uint32_t> ranks;
};

// The arguments in which two calls differ; empty if none does.
std::string Differences(const Call& first, const Call& second) {
  const Signature& a = first.signature;
  const Signature& b = second.signature;
  if (a.operation != b.operation) return "operation";
  if (first.skipped() != second.skipped()) return "count";
  std::vector<const char*> fields;
  if (a.sequence != b.sequence) fields.push_back("sequence number");
  if (a.count != b.count || (first.varies() && a.root != b.root)) {
    fields.push_back(first.varies() ? "counts" : "count");
  }
  if (a.type != b.type) fields.push_back("data type");
  if (a.reduction != b.reduction) fields.push_back("reduction");
  if (a.root != b.root && !first.varies()) fields.push_back("root");
  if (first.label != second.label) fields.push_back("label");
  return absl::StrJoin(fields, " and ");
}

std::string AlgorithmOf(const Call& call) {
  const auto algorithm = static_cast<Algorithm>(call.signature.algorithm);
  if (algorithm > Algorithm::kDoubling) return "an unknown algorithm";
  const bool allreduce = call.operation() == Operation::kAllReduce;
  return NameOf(allreduce ? Collective::kAllReduce : Collective::kAllGather, algorithm);
}

// The largest camp comes last.
std::string Describe(std::span<const Camp> camps, const Company& company) {
  constexpr size_t kMostCamps = 4;
  const Camp& largest = camps.back();
  const std::string fields = Differences(camps.front().call, largest.call);
  const Signature& odd = camps.front().call.signature;
  if (fields.empty() && odd.algorithm == largest.call.signature.algorithm &&
      odd.digest != largest.call.signature.digest) {
    return absl::StrCat(
        "the ranks disagree on an earlier call, which is no longer on record: before ",
        Describe(largest.call), ", ", company.Names(camps.front().ranks), " made other calls than ",
        company.Names(largest.ranks));
  }
  const auto called = [&](const Camp& camp) {
    return absl::StrCat(" called ", Describe(camp.call),
                        fields.empty() ? absl::StrCat(" with ", AlgorithmOf(camp.call)) : "");
  };
  std::string text = absl::StrCat("the ranks disagree on the ", fields, ": ");
  if (fields.empty()) {
    text =
        "the ranks chose different algorithms or buffer sizes; give them all the same HCCL_ALGO, "
        "HCCL_DETERMINISTIC and communicator options: ";
  }
  for (const Camp& camp : camps.first(std::min(camps.size() - 1, kMostCamps))) {
    absl::StrAppend(&text, company.Names(camp.ranks), called(camp), ", ");
  }
  const bool majority = largest.ranks.size() > camps[camps.size() - 2].ranks.size();
  return absl::StrCat(
      text, "but ",
      majority ? absl::StrCat(largest.ranks.size(), " other ranks") : company.Names(largest.ranks),
      called(largest));
}

}  // namespace

bool Dispute::between_two() const {
  if (ours.lane() == Lane::kMessage) return true;
  return ours.operation() == Operation::kAllToAllV && Differences(ours, theirs) == "count" &&
         ours.signature.digest == theirs.signature.digest;
}

std::optional<Dispute> FindDispute(std::span<const Call> ours, const wire::Report& theirs) {
  for (const wire::Entry& entry : theirs.calls()) {
    const Call call = ToCall(entry);
    if (call.lane() == Lane::kMessage) continue;
    for (const Call& own : ours) {
      if (own.signature.sequence == entry.sequence() && own.signature != call.signature) {
        return Dispute{own, call};
      }
    }
  }
  return std::nullopt;
}

std::string Describe(const Dispute& dispute, const Company& company, uint32_t rank, uint32_t peer) {
  if (dispute.between_two() && dispute.ours.lane() != Lane::kMessage) {
    return absl::StrCat("two ranks disagree on a count of ", Describe(dispute.ours), ": ",
                        company.Name(peer), " sent ", uint64_t{dispute.theirs.signature.count},
                        " elements, but ", company.Name(rank), " expected ",
                        uint64_t{dispute.ours.signature.count});
  }
  return Describe(std::vector<Camp>{{dispute.theirs, {peer}}, {dispute.ours, {rank}}}, company);
}

void Census::Add(uint32_t rank, const Call& call) {
  if (call.lane() == Lane::kMessage) return;
  Call& kept = calls_[call.signature.sequence][rank] = call;
  if (call.operation() == Operation::kAllToAllV) kept.signature.count = 0;
}

void Census::Add(const wire::Report& report) {
  for (const wire::Entry& entry : report.calls()) Add(report.rank(), ToCall(entry));
}

std::optional<Census::Finding> Census::Find(const Company& company) const {
  const Call* agreed = nullptr;
  for (const auto& [sequence, calls] : calls_) {
    std::vector<Camp> camps;
    for (const auto& [rank, call] : calls) {
      auto camp = std::ranges::find(camps, call.signature,
                                    [](const Camp& other) { return other.call.signature; });
      if (camp == camps.end()) camp = camps.insert(camp, {call});
      camp->ranks.push_back(rank);
    }
    if (camps.size() == 1) {
      agreed = &calls.begin()->second;
      continue;
    }
    std::ranges::stable_sort(camps, {}, [](const Camp& camp) { return camp.ranks.size(); });
    std::string text = Describe(camps, company);
    if (agreed != nullptr) absl::StrAppend(&text, "; their calls parted after ", Describe(*agreed));
    const size_t size = company.job_ranks.size();
    return Finding{sequence, text, calls.size() == size || 2 * camps.back().ranks.size() > size};
  }
  return std::nullopt;
}

}  // namespace hcclx
