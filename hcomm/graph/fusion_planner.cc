#include "hcomm/graph/fusion_planner.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <tuple>

#include "hccl/hcom.h"
#include "hcomm/types/data_type.h"

namespace hcclx::graph {
namespace {

enum Fusion : int64_t { kNever = 0, kByStrategy = 1, kById = 2 };

// The first segment overlaps most of the backward pass, and leaves a short tail after it.
constexpr float kDefaultPercentages[] = {96.54F, 3.46F};
constexpr double kPercentageTolerance = 0.01;

absl::Status Check(const HcclxFusionNode& node, uint32_t index) {
  const auto invalid = [index](const auto&... why) {
    return Error(HCCL_E_PARA, "node ", index, ": ", why...);
  };
  if (node.fusion < kNever || node.fusion > kById) {
    return invalid("fusion is ", node.fusion, " but must be 0, 1 or 2");
  }
  if (node.fusion == kByStrategy && node.fusionId != -1) {
    return invalid("fusionId is ", node.fusionId, " but must be -1 when fusion is 1");
  }
  if (node.fusion == kById && (node.fusionId < 0 || node.fusionId > INT32_MAX)) {
    return invalid("fusionId is ", node.fusionId, " but must be from 0 to ", INT32_MAX,
                   " when fusion is 2");
  }
  if (SizeOf(node.dataType) == 0) return invalid(NameOf(node.dataType), " is not a data type");
  if (node.count > kMaxFusedCount && node.count != HCCLX_COUNT_UNKNOWN) {
    return invalid("count is ", node.count, " but must be at most ", kMaxFusedCount);
  }
  return absl::OkStatus();
}

// Nodes that may fuse, and the places after which they are cut apart.
class Chain {
 public:
  void Append(uint32_t node, uint64_t bytes) { links_.push_back({node, bytes}); }

  // A node that is larger than the buffer stands alone.
  void CutToFit(uint64_t buffer_bytes) {
    uint64_t filled = 0;
    for (size_t i = 0; i < links_.size(); ++i) {
      if (i > 0 && filled + links_[i].bytes > buffer_bytes) {
        links_[i - 1].cut = true;
        filled = 0;
      }
      filled += links_[i].bytes;
    }
  }

  void CutBy(const SplitStrategy& strategy) {
    if (strategy.percentages.empty() && !strategy.last_indexes.empty()) {
      for (const uint32_t index : strategy.last_indexes) {
        if (index < links_.size()) links_[index].cut = true;
      }
      return;
    }
    std::span<const float> percentages = strategy.percentages;
    if (percentages.empty()) percentages = kDefaultPercentages;
    for (const std::span<Link> piece : Pieces()) CutByPercentage(piece, percentages);
  }

  void AppendBucketsTo(std::vector<Bucket>& buckets) {
    for (const std::span<Link> piece : Pieces()) {
      Bucket& bucket = buckets.emplace_back();
      for (const Link& link : piece) bucket.push_back(link.node);
    }
  }

 private:
  struct Link {
    uint32_t node;
    uint64_t bytes;
    bool cut = false;
  };

  // A segment ends with the node that brings the bytes so far up to the percentages so far.
  static void CutByPercentage(std::span<Link> piece, std::span<const float> percentages) {
    // 33.3F is not 33.3: a node that lands on the mark must not miss it by the float's error.
    constexpr double kSlack = 1 - 1e-7;
    double total = 0;
    for (const Link& link : piece) total += link.bytes;
    double mark = 0;
    size_t last = 0;
    double reached = piece.front().bytes;
    for (const float percentage : percentages.first(percentages.size() - 1)) {
      mark += total * percentage / 100 * kSlack;
      while (reached < mark && last + 1 < piece.size()) reached += piece[++last].bytes;
      piece[last].cut = true;
    }
  }

  std::vector<std::span<Link>> Pieces() {
    std::vector<std::span<Link>> pieces;
    auto begin = links_.begin();
    for (auto link = begin; link != links_.end(); ++link) {
      if (!link->cut && link + 1 != links_.end()) continue;
      pieces.emplace_back(begin, link + 1);
      begin = link + 1;
    }
    return pieces;
  }

  std::vector<Link> links_;
};

}  // namespace

absl::Status CheckPercentages(std::span<const float> percentages) {
  if (!std::ranges::all_of(percentages, [](float percentage) { return percentage > 0; })) {
    return Error(HCCL_E_PARA, "every percentage must be above 0");
  }
  const double sum = std::accumulate(percentages.begin(), percentages.end(), 0.0);
  if (std::abs(sum - 100) > kPercentageTolerance) {
    return Error(HCCL_E_PARA, "the percentages add up to ", sum, " but must add up to 100");
  }
  return absl::OkStatus();
}

absl::Status CheckLastIndexes(std::span<const uint32_t> last_indexes) {
  if (last_indexes.empty()) return Error(HCCL_E_PARA, "the list of indexes is empty");
  const auto fall = std::ranges::adjacent_find(last_indexes, std::greater_equal<>());
  if (fall != last_indexes.end()) {
    return Error(HCCL_E_PARA, "index ", fall[1], " follows ", fall[0], ", but indexes must rise");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<Bucket>> PlanFusion(std::span<const HcclxFusionNode> nodes,
                                               const SplitStrategies& strategies,
                                               uint64_t buffer_bytes) {
  std::vector<Bucket> buckets;
  // Only sums fuse, and the id tells the two kinds of fusion apart.
  std::map<std::tuple<std::string, int64_t, HcclDataType>, Chain> chains;
  for (uint32_t i = 0; i < nodes.size(); ++i) {
    const HcclxFusionNode& node = nodes[i];
    HCCLX_RETURN_IF_ERROR(Check(node, i));
    if (node.fusion == kNever || node.op != HCCL_REDUCE_SUM || node.count == HCCLX_COUNT_UNKNOWN) {
      buckets.push_back({i});
      continue;
    }
    const char* group = node.group == nullptr ? HCCL_WORLD_GROUP : node.group;
    chains[{group, node.fusionId, node.dataType}].Append(i, node.count * SizeOf(node.dataType));
  }
  for (auto& [key, chain] : chains) {
    const auto& [group, fusion_id, data_type] = key;
    if (buffer_bytes != 0) chain.CutToFit(buffer_bytes);
    if (fusion_id == -1) {
      const auto chosen = strategies.find(group);
      chain.CutBy(chosen == strategies.end() ? SplitStrategy() : chosen->second);
    }
    chain.AppendBucketsTo(buckets);
  }
  std::ranges::sort(buckets, {}, [](const Bucket& bucket) { return bucket.back(); });
  return buckets;
}

}  // namespace hcclx::graph
