// Tensors as the runtime's buffers: their types, and which of them it can take.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/Tensor.h>

#include "plugin/torch/runtime.h"

namespace hcclx::pytorch {

inline std::optional<HcclDataType> HcclTypeOf(at::ScalarType type) {
  switch (type) {
    case at::kBool:
    case at::kByte:
      return HCCL_DATA_TYPE_UINT8;
    case at::kChar:
      return HCCL_DATA_TYPE_INT8;
    case at::kShort:
      return HCCL_DATA_TYPE_INT16;
    case at::kInt:
      return HCCL_DATA_TYPE_INT32;
    case at::kLong:
      return HCCL_DATA_TYPE_INT64;
    case at::kUInt16:
      return HCCL_DATA_TYPE_UINT16;
    case at::kUInt32:
      return HCCL_DATA_TYPE_UINT32;
    case at::kUInt64:
      return HCCL_DATA_TYPE_UINT64;
    case at::kHalf:
      return HCCL_DATA_TYPE_FP16;
    case at::kBFloat16:
      return HCCL_DATA_TYPE_BFP16;
    case at::kFloat:
      return HCCL_DATA_TYPE_FP32;
    case at::kDouble:
      return HCCL_DATA_TYPE_FP64;
    default:
      return std::nullopt;
  }
}

inline std::string TypeName(at::ScalarType type) {
  return std::string(c10::getDtypeNames(type).first);
}

// The name of the tensor's type if it travels as another, for ranks to compare. Otherwise empty.
inline std::string TypeLabel(const at::Tensor& tensor) {
  const at::ScalarType type = tensor.scalar_type();
  return type != at::kBool && HcclTypeOf(type) ? std::string() : TypeName(type);
}

// A dense tensor, as the runtime sees it. A type that HCCL lacks travels as bytes.
struct Buffer {
  explicit Buffer(at::Tensor dense) : tensor(std::move(dense)) {
    const at::ScalarType real = c10::toRealValueType(tensor.scalar_type());
    const std::optional<HcclDataType> known = HcclTypeOf(real);
    type = known.value_or(HCCL_DATA_TYPE_UINT8);
    units = tensor.element_size() / (known ? c10::elementSize(real) : 1);
  }

  // The C interface spells its inputs without const, and asking for a mutable pointer would copy a
  // lazily cloned tensor.
  void* input() const { return const_cast<void*>(tensor.const_data_ptr()); }
  void* output() const { return tensor.mutable_data_ptr(); }
  uint64_t count() const { return tensor.numel() * units; }

  at::Tensor tensor;
  HcclDataType type;
  uint64_t units;  // Of `type`, in one element of the tensor.
};

inline void CheckStrided(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu() || tensor.is_cuda(),
                    "hcclx takes CPU and CUDA tensors, not one on ", tensor.device());
  TORCH_CHECK_VALUE(
      tensor.layout() == at::kStrided && !tensor.is_nested(),
      "hcclx takes dense tensors, and sparse COO tensors in all_reduce, but this one is ",
      tensor.is_nested() ? "nested" : c10::str(tensor.layout()));
  TORCH_CHECK_VALUE(!tensor.is_quantized(),
                    "hcclx cannot move a quantized tensor's scale; pass its int_repr()");
  const size_t end = (tensor.storage_offset() + 1) * tensor.element_size();
  TORCH_CHECK_VALUE(tensor.numel() == 0 || tensor.storage().nbytes() >= end,
                    "hcclx was given a tensor whose storage has been freed");
}

inline void CheckWritable(const at::Tensor& tensor) {
  CheckStrided(tensor);
  TORCH_CHECK_VALUE(
      at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
      "hcclx cannot write to an expanded tensor, whose elements share memory; clone() it");
}

inline bool IsDense(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

}  // namespace hcclx::pytorch
