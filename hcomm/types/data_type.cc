#include "hcomm/types/data_type.h"

#include "hccl/hcclx.h"

namespace hcclx::inline types {

std::string NameOf(HcclDataType type) {
  static constexpr const char* kNames[] = {
      "int8",   "int16", "int32", "fp16",   "fp32", "int64", "uint64",  "uint8",   "uint16",
      "uint32", "fp64",  "bfp16", "int128", "",     "hif8",  "fp8e4m3", "fp8e5m2", "fp8e8m0"};
  return SizeOf(type) == 0 ? std::to_string(type) : kNames[type];
}

std::string NameOf(HcclReduceOp op) {
  static constexpr const char* kNames[] = {"sum", "prod", "max", "min"};
  if (op == HCCLX_REDUCE_BAND) return "band";
  if (op == HCCLX_REDUCE_BOR) return "bor";
  if (op == HCCLX_REDUCE_BXOR) return "bxor";
  return static_cast<unsigned>(op) <= HCCL_REDUCE_MIN ? kNames[op] : std::to_string(op);
}

}  // namespace hcclx::inline types
