// How the reduce kernels are called.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hccl/hcclx.h"

namespace hcclx::device::cuda {

// A kernel's name is this and the number of its HcclDataType.
inline constexpr char kKernelPrefix[] = "hcclx_reduce_";
inline constexpr int kKernels = HCCL_DATA_TYPE_BFP16 + 1;

inline constexpr uint32_t kThreadsPerBlock = 256;
inline constexpr size_t kVectorBytes = 16;
// Loads that each thread has in flight per source, to hide the memory's latency.
inline constexpr int kVectorsPerThread = 2;

struct ReduceArguments {
  static constexpr uint32_t kListed = 32;

  // The sources and then the destinations: here, or in GPU memory if there are more.
  const std::byte* listed[kListed];
  const std::byte* const* table;
  uint32_t sources;
  uint32_t destinations;
  uint64_t count;
  int32_t op;
  bool aligned;  // Every operand is, to kVectorBytes.
};

}  // namespace hcclx::device::cuda
