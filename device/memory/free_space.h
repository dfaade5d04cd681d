// Best-fit bookkeeping of the free parts of a range. Neighbours merge.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <utility>

namespace hcclx::device {

constexpr uint64_t RoundDown(uint64_t value, uint64_t unit) { return value / unit * unit; }
constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return RoundDown(value + unit - 1, unit);
}

inline uintptr_t AddressNumber(const void* address) { return reinterpret_cast<uintptr_t>(address); }

struct Extent {
  uint64_t begin = 0;
  uint64_t end = 0;

  uint64_t size() const { return end - begin; }
};

class FreeSpace {
 public:
  std::optional<Extent> Take(uint64_t bytes, uint64_t alignment);

  // Returns the whole free extent that it has become part of.
  Extent Give(Extent extent);

 private:
  void Insert(Extent extent);
  void Erase(Extent extent);

  std::map<uint64_t, uint64_t> end_by_begin_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;  // Size and begin.
};

}  // namespace hcclx::device
