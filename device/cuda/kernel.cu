// destinations = reduce(sources) in one pass, with the same bits as device/host/reduce.h gives.
// No thread waits for anything, so a kernel always ends. Unrolling the open-ended loops would only
// multiply the time to compile.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include "device/cuda/kernel.h"

namespace hcclx::device::cuda {
namespace {

enum class Op : uint8_t { kSum, kProduct, kMax, kMin, kAnd, kOr, kXor };

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;

template <typename T>
using Wide = std::conditional_t<kIsHalf<T>, float, T>;

template <typename T>
__device__ Wide<T> Widen(T value) {
  if constexpr (std::is_same_v<T, __half>) {
    return __half2float(value);
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return __bfloat162float(value);
  } else {
    return value;
  }
}

// Rounds to nearest even, and makes every NaN the one with all bits set.
template <typename T>
__device__ T Narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, __half>) {
    return value == value ? __float2half_rn(value) : __half(__half_raw{0xffff});
  } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    return value == value ? __float2bfloat16_rn(value) : __nv_bfloat16(__nv_bfloat16_raw{0xffff});
  } else if constexpr (std::is_floating_point_v<T>) {
    std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> bits = 0;
    memcpy(&bits, &value, sizeof(T));
    if (value != value) bits = ~decltype(bits){0};
    memcpy(&value, &bits, sizeof(T));
  }
  if constexpr (!kIsHalf<T>) return value;
}

// Integers wrap. Max and min propagate NaN, and between +0 and -0 keep the left one.
template <Op kOp, typename T>
__device__ T Apply(T a, T b) {
  if constexpr (kOp == Op::kMax) {
    return b > a || b != b ? b : a;
  } else if constexpr (kOp == Op::kMin) {
    return b < a || b != b ? b : a;
  } else if constexpr (std::is_floating_point_v<T>) {
    return kOp == Op::kSum ? a + b : a * b;
  } else {
    using Unsigned = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    const auto x = static_cast<Unsigned>(static_cast<std::make_unsigned_t<T>>(a));
    const auto y = static_cast<Unsigned>(static_cast<std::make_unsigned_t<T>>(b));
    if (kOp == Op::kSum) return static_cast<T>(x + y);
    if (kOp == Op::kProduct) return static_cast<T>(x * y);
    if (kOp == Op::kAnd) return static_cast<T>(x & y);
    return static_cast<T>(kOp == Op::kOr ? x | y : x ^ y);
  }
}

// Its alignment makes a copy one load or store.
template <typename T, int kLanes>
struct alignas(sizeof(T) * kLanes) Vector {
  T lanes[kLanes];
};

__device__ const std::byte* Operand(const ReduceArguments& arguments, uint32_t index) {
  return arguments.table == nullptr ? arguments.listed[index] : arguments.table[index];
}

// Reduces kCount vectors, `stride` apart from vector `first`. A destination may be a source,
// because each vector is one thread's, which reads it before it writes.
template <typename T, Op kOp, int kLanes, int kCount>
__device__ void ReduceVectors(const ReduceArguments& arguments, uint64_t first, uint64_t stride) {
  using V = Vector<T, kLanes>;
  const auto vectors = [&](uint32_t operand) {
    return reinterpret_cast<V*>(const_cast<std::byte*>(Operand(arguments, operand))) + first;
  };
  V loaded[kCount];
  Wide<T> sums[kCount][kLanes];
  const auto load = [&](const V* from) {
    for (int i = 0; i < kCount; ++i) loaded[i] = from[i * stride];
  };
  const auto each_lane = [&](auto visit) {
    for (int i = 0; i < kCount; ++i) {
      for (int lane = 0; lane < kLanes; ++lane) visit(sums[i][lane], loaded[i].lanes[lane]);
    }
  };
  const auto add = [&](uint32_t source) {
    load(vectors(source));
    each_lane([](Wide<T>& sum, T& value) { sum = Apply<kOp>(sum, Widen(value)); });
  };
  load(vectors(0));
  each_lane([](Wide<T>& sum, T& value) { sum = Widen(value); });
  add(1);  // Outside the loop, its loads are in flight together with the first source's.
#pragma unroll 1
  for (uint32_t source = 2; source < arguments.sources; ++source) add(source);
  each_lane([](Wide<T>& sum, T& value) { value = Narrow<T>(sum); });
#pragma unroll 1
  for (uint32_t destination = 0; destination < arguments.destinations; ++destination) {
    V* to = vectors(arguments.sources + destination);
    for (int i = 0; i < kCount; ++i) to[i * stride] = loaded[i];
  }
}

// A block takes whole rows of vectors. What is left over or misaligned goes an element at a time.
template <typename T, Op kOp>
__device__ void ReduceAll(const ReduceArguments& arguments) {
  constexpr int kLanes = kVectorBytes / sizeof(T);
  constexpr uint64_t kRowVectors = uint64_t{kThreadsPerBlock} * kVectorsPerThread;
  const uint64_t rows = arguments.aligned ? arguments.count / (kRowVectors * kLanes) : 0;
#pragma unroll 1
  for (uint64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    ReduceVectors<T, kOp, kLanes, kVectorsPerThread>(arguments, row * kRowVectors + threadIdx.x,
                                                     kThreadsPerBlock);
  }
  const uint64_t thread = uint64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x;
#pragma unroll 1
  for (uint64_t element = rows * kRowVectors * kLanes + thread; element < arguments.count;
       element += uint64_t{gridDim.x} * kThreadsPerBlock) {
    ReduceVectors<T, kOp, 1, 1>(arguments, element, 0);
  }
}

template <typename T>
__device__ void Reduce(const ReduceArguments& arguments) {
  const int32_t op = arguments.op;
  if (op == HCCL_REDUCE_SUM) ReduceAll<T, Op::kSum>(arguments);
  if (op == HCCL_REDUCE_PROD) ReduceAll<T, Op::kProduct>(arguments);
  if (op == HCCL_REDUCE_MAX) ReduceAll<T, Op::kMax>(arguments);
  if (op == HCCL_REDUCE_MIN) ReduceAll<T, Op::kMin>(arguments);
  if constexpr (std::is_integral_v<T>) {
    if (op == HCCLX_REDUCE_BAND) ReduceAll<T, Op::kAnd>(arguments);
    if (op == HCCLX_REDUCE_BOR) ReduceAll<T, Op::kOr>(arguments);
    if (op == HCCLX_REDUCE_BXOR) ReduceAll<T, Op::kXor>(arguments);
  }
}

}  // namespace

// One kernel for each type, so that none gets the registers of the greediest.
#define HCCLX_KERNEL(number, type, T)                      \
  static_assert(HCCL_DATA_TYPE_##type == (number));        \
  extern "C" __global__ void hcclx_reduce_##number(        \
      const __grid_constant__ ReduceArguments arguments) { \
    Reduce<T>(arguments);                                  \
  }

HCCLX_KERNEL(0, INT8, int8_t)
HCCLX_KERNEL(1, INT16, int16_t)
HCCLX_KERNEL(2, INT32, int32_t)
HCCLX_KERNEL(3, FP16, __half)
HCCLX_KERNEL(4, FP32, float)
HCCLX_KERNEL(5, INT64, int64_t)
HCCLX_KERNEL(6, UINT64, uint64_t)
HCCLX_KERNEL(7, UINT8, uint8_t)
HCCLX_KERNEL(8, UINT16, uint16_t)
HCCLX_KERNEL(9, UINT32, uint32_t)
HCCLX_KERNEL(10, FP64, double)
HCCLX_KERNEL(11, BFP16, __nv_bfloat16)

}  // namespace hcclx::device::cuda
