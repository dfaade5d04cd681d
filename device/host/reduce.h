// The host's SIMD kernels, chosen for the CPU at run time.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "base/copy.h"
#include "hccl/hccl_types.h"

namespace hcclx::device {

// Sets each of `count` elements of every destination to the reduction of two or more sources, taken
// left to right, in one pass. A destination may be exactly a source. An element's result does not
// depend on its position, alignment, the CPU or its floating-point mode. Half precision is
// accumulated in fp32 and rounded once, to nearest even; integers wrap; max and min propagate NaN.
using ReduceKernel = void (*)(std::span<const std::byte* const> sources,
                              std::span<std::byte* const> destinations, size_t count,
                              StorePolicy stores);

// The kernels of one instruction set.
struct KernelSet {
  const char* name;
  // Null if the pair cannot be reduced.
  ReduceKernel (*find)(HcclDataType type, HcclReduceOp op);
};

// Those that this CPU can run, fastest first.
std::vector<KernelSet> KernelSets();

inline const KernelSet& FastestKernels() {
  static const KernelSet fastest = KernelSets().front();
  return fastest;
}

inline ReduceKernel FindReduceKernel(HcclDataType type, HcclReduceOp op) {
  return FastestKernels().find(type, op);
}

}  // namespace hcclx::device
