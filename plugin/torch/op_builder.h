// Builds an operation's steps. The runtime takes dense buffers, so any other tensor is copied to
// one before the call, or from one after it.
#pragma once

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include "plugin/torch/cuda_streams.h"
#include "plugin/torch/op_queue.h"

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

// A dense tensor, as the runtime sees it. Types keep their names where HCCL has them, so that it
// notices ranks that disagree. The others travel as bytes.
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

// Steps run on any thread, so they must not depend on its grad mode or inference mode.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

class OpBuilder {
 public:
  OpBuilder(int rank, int size, c10::Device device = c10::kCPU)
      : rank_(rank), size_(size), device_(device) {}

  int rank() const { return rank_; }
  int size() const { return size_; }
  c10::Device device() const { return device_; }

  Buffer Scratch(at::IntArrayRef sizes, at::ScalarType type) const {
    return Buffer(at::empty(sizes, at::TensorOptions(device_).dtype(type)));
  }

  template <typename Function>
  void Compute(Function function) {
    steps_.emplace_back(ComputeStep(std::move(function)));
  }

  // Runs after the next Call.
  template <typename Function>
  void ComputeAfterCall(Function function) {
    after_call_.emplace_back(ComputeStep(std::move(function)));
  }

  // `function` makes one call of the C interface, and owns the buffers that it passes.
  template <typename Function>
  void Call(Function function) {
    steps_.emplace_back([function = std::move(function)](HcclComm comm, aclrtStream stream) {
      Check(function(comm, stream));
      return StepResult::kQueued;
    });
    std::ranges::move(after_call_, std::back_inserter(steps_));
    after_call_.clear();
  }

  void Add(Operation::Step step) { steps_.push_back(std::move(step)); }

  Buffer Read(const at::Tensor& tensor) {
    CheckStrided(tensor);
    return IsDense(tensor) ? Buffer(tensor) : CopyOf(tensor, tensor.scalar_type());
  }

  Buffer Write(const at::Tensor& tensor) {
    CheckWritable(tensor);
    if (IsDense(tensor)) return Buffer(tensor);
    Buffer buffer = Scratch(tensor.sizes(), tensor.scalar_type());
    CopyAfterCall(tensor, buffer.tensor);
    return buffer;
  }

  Buffer CopyOf(const at::Tensor& tensor, at::ScalarType type) {
    Buffer buffer = Scratch(tensor.sizes(), type);
    Compute([to = buffer.tensor, tensor] { to.copy_(tensor); });
    return buffer;
  }

  // One buffer that holds the tensors end to end.
  Buffer ReadAll(at::TensorList tensors, at::ScalarType type) {
    return Concatenate(tensors, type, [&](const at::Tensor& tensor, const at::Tensor& part) {
      CheckStrided(tensor);
      Compute([part, tensor] { part.copy_(tensor); });
    });
  }

  Buffer WriteAll(at::TensorList tensors, at::ScalarType type) {
    return Concatenate(tensors, type, [&](const at::Tensor& tensor, const at::Tensor& part) {
      CheckWritable(tensor);
      CopyAfterCall(tensor, part);
    });
  }

  void CopyAfterCall(const at::Tensor& to, const at::Tensor& from) {
    ComputeAfterCall([to, from] { to.copy_(from); });
  }

  // The event is recorded now, because the stream's earlier work may still use what Scratch has
  // reused.
  std::vector<Operation::Step> TakeSteps(Milliseconds timeout) {
    if (device_.is_cuda()) steps_.insert(steps_.begin(), AwaitCurrentStream(device_, timeout));
    return std::move(steps_);
  }

 private:
  template <typename Function>
  auto ComputeStep(Function function) const {
    return [device = device_, function = std::move(function)](HcclComm, aclrtStream) {
      const BelowAutograd guard;
      ComputeOn(device, std::ref(function));
      return StepResult::kFinished;
    };
  }

  template <typename Visit>
  Buffer Concatenate(at::TensorList tensors, at::ScalarType type, Visit visit) const {
    int64_t total = 0;
    for (const at::Tensor& tensor : tensors) total += tensor.numel();
    Buffer buffer = Scratch({total}, type);
    int64_t offset = 0;
    for (const at::Tensor& tensor : tensors) {
      visit(tensor, buffer.tensor.narrow(0, offset, tensor.numel()).view(tensor.sizes()));
      offset += tensor.numel();
    }
    return buffer;
  }

  const int rank_;
  const int size_;
  const c10::Device device_;
  std::vector<Operation::Step> steps_;
  std::vector<Operation::Step> after_call_;
};

}  // namespace hcclx::pytorch
