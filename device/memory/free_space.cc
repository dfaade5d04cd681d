#include "device/memory/free_space.h"

#include <iterator>

namespace hcclx::device {

std::optional<Extent> FreeSpace::Take(uint64_t bytes, uint64_t alignment) {
  // A tight hole may be misaligned. After a few of those, skip to the ones that must fit.
  constexpr int kTightTries = 8;
  int tries = 0;
  for (auto next = by_size_.lower_bound({bytes, 0}); next != by_size_.end();) {
    const Extent hole{next->second, next->second + next->first};
    const uint64_t begin = RoundUp(hole.begin, alignment);
    if (begin + bytes <= hole.end) {
      Erase(hole);
      Insert({hole.begin, begin});
      Insert({begin + bytes, hole.end});
      return Extent{begin, begin + bytes};
    }
    next = ++tries < kTightTries ? std::next(next) : by_size_.lower_bound({bytes + alignment, 0});
  }
  return std::nullopt;
}

Extent FreeSpace::Give(Extent extent) {
  if (const auto after = end_by_begin_.find(extent.end); after != end_by_begin_.end()) {
    extent.end = after->second;
    Erase({after->first, after->second});
  }
  if (auto before = end_by_begin_.lower_bound(extent.begin); before != end_by_begin_.begin()) {
    --before;
    if (before->second == extent.begin) {
      extent.begin = before->first;
      Erase({before->first, before->second});
    }
  }
  Insert(extent);
  return extent;
}

void FreeSpace::Insert(Extent extent) {
  if (extent.size() == 0) return;
  end_by_begin_.emplace(extent.begin, extent.end);
  by_size_.emplace(extent.size(), extent.begin);
}

void FreeSpace::Erase(Extent extent) {
  end_by_begin_.erase(extent.begin);
  by_size_.erase({extent.size(), extent.begin});
}

}  // namespace hcclx::device
