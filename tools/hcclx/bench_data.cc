#include "tools/hcclx/bench_data.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "hcomm/types/data_type.h"

namespace hcclx {
namespace {

uint64_t Hash(uint32_t rank, uint64_t index) {
  uint64_t x = ((uint64_t{rank} << 32) + index + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 29) * 0xBF58476D1CE4E5B9;
  return x ^ x >> 32;
}

// `value` is a whole number that the type holds exactly.
uint64_t FloatBits(HcclDataType type, double value) {
  if (type == HCCL_DATA_TYPE_FP64) return std::bit_cast<uint64_t>(value);
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (type == HCCL_DATA_TYPE_FP32 || value == 0) return bits;
  if (type == HCCL_DATA_TYPE_BFP16) return bits >> 16;
  return (bits >> 16 & 0x8000) | (((bits & 0x7FFFFFFF) >> 13) - ((127 - 15) << 10));
}

template <typename T>
T Apply(HcclReduceOp op, T a, T b) {
  if (op == HCCL_REDUCE_SUM) return a + b;
  if (op == HCCL_REDUCE_PROD) return a * b;
  return op == HCCL_REDUCE_MAX ? std::max(a, b) : std::min(a, b);
}

}  // namespace

BenchData::BenchData(HcclDataType type, HcclReduceOp op, uint32_t ranks)
    : type_(type), op_(op), ranks_(ranks), size_(SizeOf(type)) {}

// Only the low size_ bytes count.
uint64_t BenchData::IntegerAt(uint32_t rank, uint64_t index) const {
  // Products are of odd numbers, which never wrap to zero.
  if (rank != kAllRanks) return Hash(rank, index) | (op_ == HCCL_REDUCE_PROD ? 1 : 0);

  // With the sign bit flipped, signed numbers compare as unsigned ones.
  const bool is_signed = type_ <= HCCL_DATA_TYPE_INT32 || type_ == HCCL_DATA_TYPE_INT64;
  const bool compares = op_ == HCCL_REDUCE_MAX || op_ == HCCL_REDUCE_MIN;
  const uint64_t sign = uint64_t{1} << (8 * size_ - 1), flip = is_signed && compares ? sign : 0;
  const auto of = [&](uint32_t peer) { return (IntegerAt(peer, index) & (2 * sign - 1)) ^ flip; };
  uint64_t result = of(0);
  for (uint32_t peer = 1; peer < ranks_; ++peer) result = Apply(op_, result, of(peer));
  return result ^ flip;
}

double BenchData::FloatAt(uint32_t rank, uint64_t index) const {
  if (rank == kAllRanks) {
    double result = FloatAt(0, index);
    for (uint32_t peer = 1; peer < ranks_; ++peer)
      result = Apply(op_, result, FloatAt(peer, index));
    return result;
  }
  const uint64_t noise = Hash(rank, index);
  // No partial result may pass `exact`, so at any one position only so many ranks take part.
  const uint64_t exact = type_ == HCCL_DATA_TYPE_BFP16  ? 1 << 8
                         : type_ == HCCL_DATA_TYPE_FP16 ? 1 << 11
                                                        : 1 << 24;
  const uint64_t turn = (rank + index) % ranks_;
  uint64_t magnitude = 1 + noise % exact;
  if (op_ == HCCL_REDUCE_PROD) magnitude = turn < 5 ? 1 + noise % 3 : 1;
  if (op_ == HCCL_REDUCE_SUM) {
    if (turn >= exact) return 0;
    magnitude = 1 + noise % std::max<uint64_t>(exact / ranks_, 1);
  }
  return (noise >> 63 != 0 ? -1.0 : 1.0) * static_cast<double>(magnitude);
}

const std::byte* BenchData::Period(uint32_t rank) {
  std::vector<std::byte>& period = periods_[rank];
  if (period.empty()) {
    period.resize(kPeriod * size_);
    for (uint64_t i = 0; i < kPeriod; ++i) {
      const uint64_t bits =
          IsFloat(type_) ? FloatBits(type_, FloatAt(rank, i)) : IntegerAt(rank, i);
      std::memcpy(&period[i * size_], &bits, std::min(size_, sizeof(bits)));
    }
  }
  return period.data();
}

void BenchData::Fill(uint32_t rank, std::byte* data, uint64_t count) {
  for (uint64_t at = 0; at < count; at += kPeriod) {
    std::memcpy(data + at * size_, Period(rank), std::min(kPeriod, count - at) * size_);
  }
}

std::optional<uint64_t> BenchData::FirstWrong(uint32_t rank, uint64_t start, const std::byte* data,
                                              uint64_t count) {
  for (uint64_t at = 0; at < count;) {
    const uint64_t phase = (start + at) % kPeriod, length = std::min(count - at, kPeriod - phase);
    const std::byte* expected = Period(rank) + phase * size_;
    const std::byte* actual = data + at * size_;
    if (std::memcmp(actual, expected, length * size_) != 0) {
      return at + (std::mismatch(actual, actual + length * size_, expected).first - actual) / size_;
    }
    at += length;
  }
  return std::nullopt;
}

}  // namespace hcclx
