#include "test/mixer/buffer.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "test/mixer/scenario.h"

namespace hcclx::test::mixer {
namespace {

// Sometimes none, so that a range may touch the end of its allocation.
size_t GuardBytes(uint64_t random, size_t alignment) {
  return random % 4 == 0 ? 0 : (random >> 8) % 100 * alignment;
}

}  // namespace

void Require(int code) {
  if (code == 0) return;
  const char* text = aclGetRecentErrMsg();
  throw std::runtime_error(Text("code ", code, ": ", text == nullptr ? "no message" : text));
}

// Half are aclrtMalloc's, which has the most paths.
Buffer::Buffer(size_t bytes, size_t alignment, uint64_t seed, bool on_device)
    : kind_(on_device || Hash(seed, 0) % 3 == 0 ? Kind::kDevice
                                                : static_cast<Kind>(Hash(seed, 1) % 4)),
      bytes_(bytes),
      offset_(GuardBytes(Hash(seed, 2), alignment)),
      expected_(std::max<size_t>(1, offset_ + bytes + GuardBytes(Hash(seed, 3), 1))) {
  const size_t total = expected_.size();
  void* base = nullptr;
  if (kind_ == Kind::kMalloc) {
    base = std::malloc(total);
  } else if (kind_ == Kind::kDevice) {
    Require(aclrtMalloc(&base, total, ACL_MEM_MALLOC_HUGE_FIRST));
  } else if (kind_ == Kind::kHost) {
    Require(aclrtMallocHost(&base, total));
  } else {
    aclrtPhysicalMemProp properties = {ACL_MEM_HANDLE_TYPE_NONE,
                                       ACL_MEM_ALLOCATION_TYPE_PINNED,
                                       ACL_HBM_MEM_HUGE,
                                       {0, ACL_MEM_LOCATION_TYPE_DEVICE},
                                       0};
    int32_t device = 0;
    Require(aclrtGetDevice(&device));
    properties.location.id = device;
    size_t unit = 0;
    Require(
        aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &unit));
    const size_t rounded = (total + unit - 1) / unit * unit;
    Require(aclrtReserveMemAddress(&base, rounded, 0, nullptr, 1));
    Require(aclrtMallocPhysical(&physical_, rounded, &properties, 0));
    Require(aclrtMapMem(base, rounded, 0, physical_, 0));
  }
  base_ = static_cast<std::byte*>(base);
  Fill(Hash(seed, 4));
}

Buffer::~Buffer() {
  if (kind_ == Kind::kMalloc) {
    std::free(base_);
  } else if (kind_ == Kind::kDevice) {
    aclrtFree(base_);
  } else if (kind_ == Kind::kHost) {
    aclrtFreeHost(base_);
  } else {
    aclrtUnmapMem(base_);
    aclrtFreePhysical(physical_);
    aclrtReleaseMemAddress(base_);
  }
}

void Buffer::Fill(uint8_t value) {
  std::memset(base_, value, expected_.size());
  std::memset(expected_.data(), value, expected_.size());
}

std::string Buffer::FindDifference() const {
  if (std::memcmp(base_, expected_.data(), expected_.size()) == 0) return "";
  constexpr const char* kKinds[] = {"malloc", "aclrtMalloc", "aclrtMallocHost", "mapped"};
  size_t at = 0;
  while (at + 1 < expected_.size() && base_[at] == expected_[at]) ++at;
  return Text("byte ", static_cast<int64_t>(at - offset_), " of ", bytes_, " in ",
              kKinds[static_cast<size_t>(kind_)], " memory is ", static_cast<int>(base_[at]),
              " but should be ", static_cast<int>(expected_[at]));
}

}  // namespace hcclx::test::mixer
