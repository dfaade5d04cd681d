// The reduce kernels beside memcpy. Bytes per second count everything read and everything written.
#include <benchmark/benchmark.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#include "device/host/reduce.h"
#include "hcomm/types/data_type.h"

namespace hcclx {
namespace {

class Buffers {
 public:
  Buffers(size_t count, size_t bytes) {
    // Skewed, because buffers at one offset in their pages fight for the same cache sets.
    const size_t stride = (bytes + kPage - 1) / kPage * kPage + size_t{5} * 64;
    memory_.reset(static_cast<std::byte*>(std::aligned_alloc(64, count * stride)));
    std::memset(memory_.get(), 0x3C, count * stride);  // A normal number in every type.
    for (size_t i = 0; i < count; ++i) pointers.push_back(memory_.get() + i * stride);
  }

  std::vector<std::byte*> pointers;

 private:
  static constexpr size_t kPage = 4096;
  std::unique_ptr<std::byte, decltype(&std::free)> memory_{nullptr, std::free};
};

void Copy(benchmark::State& state, StorePolicy stores) {
  const size_t bytes = state.range(0);
  const Buffers buffers(2, bytes);
  for ([[maybe_unused]] auto turn : state) {
    hcclx::Copy(buffers.pointers[1], buffers.pointers[0], bytes, stores);
    benchmark::ClobberMemory();
  }
  state.SetBytesProcessed(state.iterations() * 2 * state.range(0));
}

void Reduce(benchmark::State& state, HcclDataType type, HcclReduceOp op, size_t sources = 2,
            size_t destinations = 1, StorePolicy stores = StorePolicy::kCached) {
  const size_t bytes = state.range(0), count = bytes / SizeOf(type);
  const Buffers buffers(sources + destinations, bytes);
  const device::ReduceKernel kernel = device::FindReduceKernel(type, op);
  for ([[maybe_unused]] auto turn : state) {
    kernel({buffers.pointers.data(), sources}, {&buffers.pointers[sources], destinations}, count,
           stores);
  }
  state.SetBytesProcessed(state.iterations() * state.range(0) * buffers.pointers.size());
}

void Sizes(benchmark::internal::Benchmark* benchmark) {
  for (const int bytes : {8, 1 << 10, 64 << 10, 1 << 20, 32 << 20}) benchmark->Arg(bytes);
}

constexpr HcclDataType kFp32 = HCCL_DATA_TYPE_FP32;
constexpr HcclReduceOp kSum = HCCL_REDUCE_SUM;

BENCHMARK_CAPTURE(Copy, memcpy, StorePolicy::kCached)->Apply(Sizes);
BENCHMARK_CAPTURE(Copy, streaming, StorePolicy::kStreaming)->Apply(Sizes);
BENCHMARK_CAPTURE(Copy, prefetching, StorePolicy::kMixed)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp32_sum, kFp32, kSum)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp16_sum, HCCL_DATA_TYPE_FP16, kSum)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, bf16_sum, HCCL_DATA_TYPE_BFP16, kSum)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp32_max, kFp32, HCCL_REDUCE_MAX)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, int8_prod, HCCL_DATA_TYPE_INT8, HCCL_REDUCE_PROD)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, int64_min, HCCL_DATA_TYPE_INT64, HCCL_REDUCE_MIN)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp32_sum_2_to_2, kFp32, kSum, 2, 2)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp32_sum_2_to_2_streaming, kFp32, kSum, 2, 2, StorePolicy::kStreaming)
    ->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp32_sum_8_to_8, kFp32, kSum, 8, 8)->Apply(Sizes);
BENCHMARK_CAPTURE(Reduce, fp32_sum_8_to_8_streaming, kFp32, kSum, 8, 8, StorePolicy::kStreaming)
    ->Apply(Sizes);

}  // namespace
}  // namespace hcclx
