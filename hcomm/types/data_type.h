#pragma once

#include <cstddef>
#include <string>

#include "hccl/hccl_types.h"

namespace hcclx::inline types {

inline constexpr unsigned char kTypeSizes[] = {1, 2, 4, 2,  4, 8, 8, 1, 2,
                                               4, 8, 2, 16, 0, 1, 1, 1, 1};

// Zero if `type` is not a data type.
constexpr size_t SizeOf(HcclDataType type) {
  const auto index = static_cast<size_t>(type);
  return index < sizeof(kTypeSizes) ? kTypeSizes[index] : 0;
}

constexpr bool IsHalfPrecision(HcclDataType type) {
  return type == HCCL_DATA_TYPE_FP16 || type == HCCL_DATA_TYPE_BFP16;
}

constexpr bool IsFloat(HcclDataType type) {
  return IsHalfPrecision(type) || type == HCCL_DATA_TYPE_FP32 || type == HCCL_DATA_TYPE_FP64;
}

// As hccl_test spells them, such as "fp32" and "sum"; an unknown value as its number.
std::string NameOf(HcclDataType type);
std::string NameOf(HcclReduceOp op);

}  // namespace hcclx::inline types
