#include "device/host/reduce.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

#include "hccl/hcclx.h"
#include "hcomm/types/data_type.h"

namespace hcclx::device {
namespace {

// ---- The reference: one element at a time, with half precision from its definition.

struct HalfFormat {
  int fraction_bits, bias;

  uint64_t infinity() const { return 0x7FFF >> fraction_bits << fraction_bits; }

  float Decode(uint64_t bits) const {
    const uint64_t magnitude = bits & 0x7FFF, one = 1 << fraction_bits;
    const int exponent = static_cast<int>(magnitude >> fraction_bits);
    const float value = magnitude > infinity() ? NAN
                        : magnitude == infinity()
                            ? INFINITY
                            : ldexpf(magnitude % one + (exponent ? one : 0),
                                     std::max(exponent, 1) - bias - fraction_bits);
    return bits & 0x8000 ? -value : value;
  }

  uint64_t Encode(float value) const {
    if (std::isnan(value)) return 0xFFFF;
    const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
    if (std::isinf(value)) return sign | infinity();
    const int exponent = std::max(ilogbf(value), 1 - bias);
    const auto steps =
        static_cast<uint64_t>(rint(ldexp(std::fabs(value), fraction_bits - exponent)));
    return sign |
           std::min<uint64_t>(((exponent + bias - 1ULL) << fraction_bits) + steps, infinity());
  }
};

template <typename T>
T Arithmetic(HcclReduceOp op, T a, T b) {
  if (op == HCCL_REDUCE_SUM) return a + b;
  if (op == HCCL_REDUCE_PROD) return a * b;
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return op == HCCL_REDUCE_MAX ? std::max(a, b) : std::min(a, b);
}

template <typename T, typename Bits>
uint64_t ReferenceFloat(HcclReduceOp op, const uint64_t* bits, size_t n) {
  T result = std::bit_cast<T>(static_cast<Bits>(bits[0]));
  for (size_t i = 1; i < n; ++i) {
    result = Arithmetic(op, result, std::bit_cast<T>(static_cast<Bits>(bits[i])));
  }
  return std::isnan(result) ? ~uint64_t{0} : std::bit_cast<Bits>(result);
}

// Only the low SizeOf(type) bytes of the result count.
uint64_t Reference(HcclDataType type, HcclReduceOp op, const uint64_t* bits, size_t n) {
  if (type == HCCL_DATA_TYPE_FP32) return ReferenceFloat<float, uint32_t>(op, bits, n);
  if (type == HCCL_DATA_TYPE_FP64) return ReferenceFloat<double, uint64_t>(op, bits, n);
  if (IsHalfPrecision(type)) {
    const auto format = type == HCCL_DATA_TYPE_FP16 ? HalfFormat{10, 15} : HalfFormat{7, 127};
    float result = format.Decode(bits[0]);
    for (size_t i = 1; i < n; ++i) result = Arithmetic(op, result, format.Decode(bits[i]));
    return format.Encode(result);
  }
  const bool is_signed = type <= HCCL_DATA_TYPE_INT32 || type == HCCL_DATA_TYPE_INT64;
  const uint64_t flip = is_signed ? uint64_t{1} << (8 * SizeOf(type) - 1) : 0;
  uint64_t result = bits[0];
  for (size_t i = 1; i < n; ++i) {
    if (op == HCCL_REDUCE_SUM) result += bits[i];
    if (op == HCCL_REDUCE_PROD) result *= bits[i];
    if (op == HCCL_REDUCE_MAX && (bits[i] ^ flip) > (result ^ flip)) result = bits[i];
    if (op == HCCL_REDUCE_MIN && (bits[i] ^ flip) < (result ^ flip)) result = bits[i];
    if (op == HCCLX_REDUCE_BAND) result &= bits[i];
    if (op == HCCLX_REDUCE_BOR) result |= bits[i];
    if (op == HCCLX_REDUCE_BXOR) result ^= bits[i];
  }
  return result;
}

// ---- The fixture

constexpr HcclReduceOp kOps[] = {HCCL_REDUCE_SUM,  HCCL_REDUCE_PROD,  HCCL_REDUCE_MAX,
                                 HCCL_REDUCE_MIN,  HCCLX_REDUCE_BAND, HCCLX_REDUCE_BOR,
                                 HCCLX_REDUCE_BXOR};

bool IsFloat(HcclDataType type) {
  return IsHalfPrecision(type) || type == HCCL_DATA_TYPE_FP32 || type == HCCL_DATA_TYPE_FP64;
}

// Ends `slack` bytes before a page that faults, and has a known byte everywhere around it.
class Fenced {
 public:
  Fenced(size_t bytes, size_t slack)
      : bytes_(bytes), usable_((bytes + slack + kMargin + page_ - 1) / page_ * page_) {
    base_ = static_cast<std::byte*>(
        mmap(nullptr, usable_ + page_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base_ + usable_, page_, PROT_NONE);
    std::memset(base_, 0xA5, usable_);
    data = base_ + usable_ - slack - bytes;
  }
  ~Fenced() { munmap(base_, usable_ + page_); }

  bool FenceIntact() const {
    const auto untouched = [](std::byte b) { return b == std::byte{0xA5}; };
    return std::all_of(data - kMargin, data, untouched) &&
           std::all_of(data + bytes_, base_ + usable_, untouched);
  }

  std::byte* data;

 private:
  static constexpr size_t kMargin = 64;
  const size_t page_ = getpagesize();
  size_t bytes_, usable_;
  std::byte* base_;
};

class ReduceTest : public testing::TestWithParam<KernelSet> {
 protected:
  struct Shape {
    size_t count, sources, destinations;
    StorePolicy stores = StorePolicy::kCached;
    bool in_place = false;
  };

  // Any bits, or bits near 1 (so that floats interact), or an extreme of some type.
  uint64_t Draw(size_t size) {
    constexpr uint64_t kTops[] = {0,      0x8000, 0xFFFF, 0x7FFF, 0x7C00, 0xFC00, 0x7BFF,
                                  0x7F80, 0xFF80, 0x7F7F, 0x7FF0, 0xFFF0, 0x0001};
    const uint64_t bits = random_();
    const uint64_t top = bits % 8 == 0 ? kTops[bits / 8 % std::size(kTops)] << 48
                         : bits % 8 == 1
                             ? bits
                             : (bits & ~(0x7CULL << 56)) | (size == 2 ? 0x3CULL : 0x3FULL) << 56;
    return top >> (64 - 8 * size);
  }

  // `values` holds all sources of element 0, then all of element 1, and so on.
  void Check(HcclDataType type, HcclReduceOp op, const Shape& shape,
             const std::vector<uint64_t>& values) {
    const size_t size = SizeOf(type);
    std::deque<Fenced> buffers;
    const auto allocate = [&] {
      const size_t slack = random_() % 2 == 0 ? 0 : random_() % 64 / size * size;
      return buffers.emplace_back(shape.count * size, slack).data;
    };
    std::vector<std::byte*> sources(shape.sources), destinations(shape.destinations);
    std::generate(sources.begin(), sources.end(), allocate);
    std::generate(destinations.begin(), destinations.end(), allocate);
    if (shape.in_place) destinations[0] = sources[random_() % shape.sources];
    for (size_t i = 0; i < values.size(); ++i) {
      std::memcpy(sources[i % shape.sources] + i / shape.sources * size, &values[i], size);
    }

    GetParam().find(type, op)({sources.data(), sources.size()}, destinations, shape.count,
                              shape.stores);

    for (size_t i = 0; i < shape.count; ++i) {
      const uint64_t* inputs = &values[i * shape.sources];
      const uint64_t expected = Reference(type, op, inputs, shape.sources);
      for (const std::byte* destination : destinations) {
        if (std::memcmp(destination + i * size, &expected, size) == 0) continue;
        FAIL() << NameOf(type) << ' ' << NameOf(op) << ": element " << i << " of " << shape.count
               << " from " << shape.sources << " sources, starting " << std::hex << inputs[0]
               << ", " << inputs[1] << ", should be " << expected;
      }
    }
    for (const Fenced& buffer : buffers) ASSERT_TRUE(buffer.FenceIntact()) << shape.count;
  }

  void CheckRandom(HcclDataType type, HcclReduceOp op, const Shape& shape) {
    std::vector<uint64_t> values(shape.count * shape.sources);
    for (uint64_t& value : values) value = Draw(SizeOf(type));
    Check(type, op, shape, values);
  }

  std::mt19937_64 random_{7};
};

TEST_P(ReduceTest, EveryTypeOperationAndShapeMatchesTheReference) {
  for (int number = 0; number <= HCCL_DATA_TYPE_BFP16; ++number) {
    const auto type = static_cast<HcclDataType>(number);
    for (const HcclReduceOp op : std::span(kOps).first(IsFloat(type) ? 4 : 7)) {
      for (size_t turn = 0; turn < 42; ++turn) {
        const Shape shape{
            .count = turn < 18 ? turn : random_() % ((turn % 5 == 0 ? 2500 : 900) / SizeOf(type)),
            .sources = turn % 2 == 0 ? 2 : 3 + random_() % 3,
            .destinations = 1 + turn % 3,
            .stores = static_cast<StorePolicy>(turn / 6 % 3),
            .in_place = random_() % 2 == 0};
        ASSERT_NO_FATAL_FAILURE(CheckRandom(type, op, shape));
      }
    }
  }
}

TEST_P(ReduceTest, EveryHalfPrecisionValueSurvivesAndRoundsToEven) {
  for (const HcclDataType type : {HCCL_DATA_TYPE_FP16, HCCL_DATA_TYPE_BFP16}) {
    std::vector<uint64_t> with_zero, with_neighbour, with_any;
    for (uint64_t bits = 0; bits < 0x10000; ++bits) {
      with_zero.insert(with_zero.end(), {bits, 0x8000});
      with_neighbour.insert(with_neighbour.end(), {bits, bits ^ 1});  // The sum is a tie.
      with_any.insert(with_any.end(), {bits, Draw(2)});
    }
    Check(type, HCCL_REDUCE_SUM, {0x10000, 2, 1}, with_zero);
    Check(type, HCCL_REDUCE_SUM, {0x10000, 2, 1}, with_neighbour);
    Check(type, HCCL_REDUCE_PROD, {0x10000, 2, 1}, with_any);
  }
}

TEST_P(ReduceTest, HalfPrecisionIsRoundedOnceAtTheEnd) {
  const auto sum = [](HcclDataType type, const std::vector<uint16_t>& values) {
    std::vector<const std::byte*> sources;
    sources.reserve(values.size());
    for (const uint16_t& value : values)
      sources.push_back(reinterpret_cast<const std::byte*>(&value));
    uint16_t result = 0;
    auto* destination = reinterpret_cast<std::byte*>(&result);
    GetParam().find(type, HCCL_REDUCE_SUM)(sources, {&destination, 1}, 1, StorePolicy::kCached);
    return result;
  };
  EXPECT_EQ(sum(HCCL_DATA_TYPE_BFP16, {0x4380, 0x40E0}), 0x4384);          // 256 + 7 gives 264.
  EXPECT_EQ(sum(HCCL_DATA_TYPE_BFP16, {0x4380, 0x3F80, 0x3F80}), 0x4381);  // 256 + 1 + 1
  EXPECT_EQ(sum(HCCL_DATA_TYPE_FP16, {0x7BFF, 0x7BFF, 0xFBFF}), 0x7BFF);   // max + max - max
}

TEST_P(ReduceTest, ThousandsOfSourcesAndManyDestinations) {
  CheckRandom(HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM, {83, 2000, 70, StorePolicy::kStreaming, true});
}

TEST_P(ReduceTest, OtherPairsHaveNoKernel) {
  EXPECT_EQ(GetParam().find(HCCL_DATA_TYPE_FP32, HCCLX_REDUCE_BOR), nullptr);
  EXPECT_EQ(GetParam().find(HCCL_DATA_TYPE_INT128, HCCL_REDUCE_SUM), nullptr);
  EXPECT_EQ(GetParam().find(HCCL_DATA_TYPE_RESERVED, HCCL_REDUCE_SUM), nullptr);
  for (const int op : {4, 63, 67, 255}) {
    EXPECT_EQ(GetParam().find(HCCL_DATA_TYPE_INT32, static_cast<HcclReduceOp>(op)), nullptr);
  }
}

TEST(Copy, EveryKindOfStoresAtEveryAlignment) {
  std::mt19937 random(7);
  for (const StorePolicy stores :
       {StorePolicy::kCached, StorePolicy::kStreaming, StorePolicy::kMixed}) {
    for (size_t turn = 0; turn < 300; ++turn) {
      const size_t bytes = turn < 70 ? turn : random() % 2500;
      const Fenced source(bytes, 0), destination(bytes, turn % 64);
      std::generate_n(source.data, bytes, [&] { return static_cast<std::byte>(random()); });
      Copy(destination.data, source.data, bytes, stores);
      ASSERT_EQ(std::memcmp(destination.data, source.data, bytes), 0) << bytes;
      ASSERT_TRUE(destination.FenceIntact()) << bytes;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Target, ReduceTest, testing::ValuesIn(KernelSets()),
                         [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace hcclx::device
