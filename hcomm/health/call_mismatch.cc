#include "hcomm/health/call_mismatch.h"

#include <algorithm>

#include "absl/strings/str_join.h"

namespace hcclx::health {
namespace {

struct CallVariant {
  Call call;
  std::vector<uint32_t> ranks;
};

// The arguments in which two calls differ; empty if none does.
std::string Differences(const Call& first, const Call& second) {
  const transport::Signature& a = first.signature;
  const transport::Signature& b = second.signature;
  if (a.operation != b.operation) return "operation";
  if (first.skipped() != second.skipped()) return "count";
  std::vector<const char*> fields;
  if (a.sequence != b.sequence) fields.push_back("sequence number");
  if (a.count != b.count || (first.traits().Has(kUneven) && a.root != b.root)) {
    fields.push_back(first.traits().Has(kUneven) ? "counts" : "count");
  }
  if (a.type != b.type) fields.push_back("data type");
  if (a.reduction != b.reduction) fields.push_back("reduction");
  if (a.root != b.root && !first.traits().Has(kUneven)) fields.push_back("root");
  if (first.label != second.label) fields.push_back("label");
  return absl::StrJoin(fields, " and ");
}

// The largest variant comes last.
std::string Describe(std::span<const CallVariant> variants, const RankNamer& namer) {
  constexpr size_t kMostVariants = 4;
  const CallVariant& largest = variants.back();
  const std::string fields = Differences(variants.front().call, largest.call);
  const transport::Signature& odd = variants.front().call.signature;
  if (fields.empty() && odd.algorithm == largest.call.signature.algorithm &&
      odd.digest != largest.call.signature.digest) {
    return absl::StrCat(
        "the ranks disagree on an earlier call, which is no longer on record: before ",
        Describe(largest.call), ", ", namer.Names(variants.front().ranks),
        " made other calls than ", namer.Names(largest.ranks));
  }
  const auto called = [&](const CallVariant& variant) {
    return absl::StrCat(
        " called ", Describe(variant.call),
        fields.empty() ? absl::StrCat(" with ", AlgorithmNameOf(variant.call.signature)) : "");
  };
  std::string text = absl::StrCat("the ranks disagree on the ", fields, ": ");
  if (fields.empty()) {
    text =
        "the ranks chose different algorithms or buffer sizes; give them all the same HCCL_ALGO, "
        "HCCL_DETERMINISTIC and communicator options: ";
  }
  for (const CallVariant& variant : variants.first(std::min(variants.size() - 1, kMostVariants))) {
    absl::StrAppend(&text, namer.Names(variant.ranks), called(variant), ", ");
  }
  const bool majority = largest.ranks.size() > variants[variants.size() - 2].ranks.size();
  return absl::StrCat(
      text, "but ",
      majority ? absl::StrCat(largest.ranks.size(), " other ranks") : namer.Names(largest.ranks),
      called(largest));
}

}  // namespace

bool CallMismatch::between_two() const {
  if (ours.is_p2p()) return true;
  return ours.operation() == Operation::kAllToAllV && Differences(ours, theirs) == "count" &&
         ours.signature.digest == theirs.signature.digest;
}

std::optional<CallMismatch> FindMismatch(std::span<const Call> ours, const wire::Report& theirs) {
  for (const wire::CallRecord& entry : theirs.calls()) {
    const Call call = ToCall(entry);
    if (call.is_p2p()) continue;
    for (const Call& own : ours) {
      if (own.signature.sequence == entry.sequence() && own.signature != call.signature) {
        return CallMismatch{own, call};
      }
    }
  }
  return std::nullopt;
}

std::string Describe(const CallMismatch& mismatch, const RankNamer& namer, uint32_t rank,
                     uint32_t peer) {
  if (mismatch.between_two() && !mismatch.ours.is_p2p()) {
    return absl::StrCat("two ranks disagree on a count of ", Describe(mismatch.ours), ": ",
                        namer.Name(peer), " sent ", uint64_t{mismatch.theirs.signature.count},
                        " elements, but ", namer.Name(rank), " expected ",
                        uint64_t{mismatch.ours.signature.count});
  }
  return Describe(std::vector<CallVariant>{{mismatch.theirs, {peer}}, {mismatch.ours, {rank}}},
                  namer);
}

void CallComparison::Add(uint32_t rank, const Call& call) {
  if (call.is_p2p()) return;
  Call& kept = calls_[call.signature.sequence][rank] = call;
  if (call.operation() == Operation::kAllToAllV) kept.signature.count = 0;
}

void CallComparison::Add(const wire::Report& report) {
  for (const wire::CallRecord& entry : report.calls()) Add(report.rank(), ToCall(entry));
}

std::optional<CallComparison::Finding> CallComparison::Find(const RankNamer& namer) const {
  const Call* agreed = nullptr;
  for (const auto& [sequence, calls] : calls_) {
    std::vector<CallVariant> variants;
    for (const auto& [rank, call] : calls) {
      auto variant = std::ranges::find(
          variants, call.signature, [](const CallVariant& other) { return other.call.signature; });
      if (variant == variants.end()) variant = variants.insert(variant, {call});
      variant->ranks.push_back(rank);
    }
    if (variants.size() == 1) {
      agreed = &calls.begin()->second;
      continue;
    }
    std::ranges::stable_sort(variants, {},
                             [](const CallVariant& variant) { return variant.ranks.size(); });
    std::string text = Describe(variants, namer);
    if (agreed != nullptr) absl::StrAppend(&text, "; their calls parted after ", Describe(*agreed));
    const size_t size = namer.job_ranks.size();
    return Finding{sequence, text, calls.size() == size || 2 * variants.back().ranks.size() > size};
  }
  return std::nullopt;
}

}  // namespace hcclx::health
