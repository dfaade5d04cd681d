// Expresses each of PyTorch's reductions, on each type, as one that the runtime has.
#pragma once

#include <ATen/ops/view_as_real.h>

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "plugin/torch/op_builder.h"

namespace hcclx::pytorch {

class Reduction {
 public:
  // Refuses what has no meaning, before any data moves.
  Reduction(const c10d::ReduceOp& op, at::ScalarType type, int ranks) : type_(type) {
    using Op = c10d::ReduceOp;
    static constexpr std::array kNames = {"SUM",  "AVG", "PRODUCT", "MIN",        "MAX",
                                          "BAND", "BOR", "BXOR",    "PREMUL_SUM", "UNUSED"};
    const auto require = [&](bool possible) {
      TORCH_CHECK_TYPE(possible, "hcclx cannot apply ReduceOp.", kNames.at(op.op_),
                       " to tensors of type ", type);
    };
    const bool boolean = type == at::kBool;
    const bool integer = at::isIntegralType(type, /*includeBool=*/false);
    const bool complex = at::isComplexType(type);
    if (c10::isFloat8Type(type)) type_ = at::kFloat;
    require(HcclTypeOf(c10::toRealValueType(type_)).has_value());

    switch (op.op_) {
      case Op::SUM:
        op_ = boolean ? HCCL_REDUCE_MAX : HCCL_REDUCE_SUM;
        break;
      case Op::PRODUCT:
        op_ = boolean ? HCCL_REDUCE_MIN : HCCL_REDUCE_PROD;
        break;
      case Op::MIN:
        op_ = HCCL_REDUCE_MIN;
        break;
      case Op::MAX:
        op_ = HCCL_REDUCE_MAX;
        break;
      case Op::BAND:
        op_ = HCCLX_REDUCE_BAND;
        break;
      case Op::BOR:
        op_ = HCCLX_REDUCE_BOR;
        break;
      case Op::BXOR:
        op_ = HCCLX_REDUCE_BXOR;
        break;
      case Op::AVG:
        require(!boolean && type != at::kUInt64);
        divisor_ = ranks;
        // The sum may not fit where the mean does.
        if (integer) type_ = at::kLong;
        if (type == at::kHalf) type_ = at::kFloat;
        if (type == at::kComplexHalf) type_ = at::kComplexFloat;
        break;
      case Op::PREMUL_SUM: {
        require(!boolean && !integer);
        const auto* factor = static_cast<c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
        TORCH_CHECK_VALUE(factor != nullptr, "hcclx: ReduceOp.PREMUL_SUM has no factor");
        const at::Tensor& tensor = factor->tensor_factor;
        const DefaultFloatMode mode;
        factor_ = tensor.defined() ? tensor.item<double>() : factor->double_factor;
        break;
      }
      default:
        require(false);
    }
    require(!complex || op_ == HCCL_REDUCE_SUM);
    require(boolean || integer || (op.op_ != Op::BAND && op.op_ != Op::BOR && op.op_ != Op::BXOR));
    if (op.op_ == Op::AVG || factor_ || boolean || !HcclTypeOf(type)) {
      label_ = std::string(kNames.at(op.op_)) + " of " + TypeName(type);
    }
  }

  HcclReduceOp op() const { return op_; }
  const std::string& label() const { return label_; }

  Buffer Read(OpBuilder& builder, const at::Tensor& tensor) const {
    if (type_ == tensor.scalar_type() && !factor_) return builder.Read(tensor);
    CheckStrided(tensor);
    return Scaled(builder, builder.CopyOf(tensor, type_));
  }

  Buffer ReadAll(OpBuilder& builder, at::TensorList tensors) const {
    return Scaled(builder, builder.ReadAll(tensors, type_));
  }

  Buffer Write(OpBuilder& builder, const at::Tensor& tensor) const {
    const bool direct = type_ == tensor.scalar_type() && IsDense(tensor);
    return StoreResult(builder, direct ? Buffer(tensor) : builder.Scratch(tensor.sizes(), type_),
                       tensor);
  }

  // Sees that the result, which the call leaves in `buffer`, ends up in `tensor`.
  Buffer StoreResult(OpBuilder& builder, Buffer buffer, const at::Tensor& tensor) const {
    CheckWritable(tensor);
    if (divisor_ > 1) {
      builder.ComputeAfterCall([sum = Reals(buffer), divisor = divisor_] {
        InDefaultFloatMode(sum, [&] {
          sum.scalar_type() == at::kLong ? sum.div_(divisor, "trunc") : sum.div_(divisor);
        });
      });
    }
    if (!buffer.tensor.is_same(tensor)) builder.CopyAfterCall(tensor, buffer.tensor);
    return buffer;
  }

 private:
  // ATen's complex arithmetic rounds differently in a vector and in a loop's tail.
  static at::Tensor Reals(const Buffer& buffer) {
    return buffer.tensor.is_complex() ? at::view_as_real(buffer.tensor) : buffer.tensor;
  }

  Buffer Scaled(OpBuilder& builder, Buffer copy) const {
    if (!factor_) return copy;
    builder.Compute([tensor = Reals(copy), factor = *factor_] {
      InDefaultFloatMode(tensor, [&] { tensor.mul_(factor); });
    });
    return copy;
  }

  at::ScalarType type_;  // What the runtime reduces.
  HcclReduceOp op_ = HCCL_REDUCE_SUM;
  std::optional<double> factor_;
  int divisor_ = 1;
  std::string label_;
};

}  // namespace hcclx::pytorch
