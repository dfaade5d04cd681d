#include "hcomm/executor/gpu_steps.h"

namespace hcclx {

bool GpuSteps::Copy(std::byte* to, const std::byte* from, size_t bytes) const {
  return from == nullptr || Check(gpu_.Copy(to, from, bytes));
}

bool GpuSteps::Reduce(std::span<const std::byte* const> sources,
                      std::span<std::byte* const> destinations, size_t count,
                      const Signature& signature) const {
  return Check(gpu_.Reduce({sources, destinations, count, static_cast<HcclDataType>(signature.type),
                            static_cast<HcclReduceOp>(signature.reduction)}));
}

bool GpuSteps::Fit(GpuBuffer& buffer, size_t bytes) const { return Check(buffer.Fit(gpu_, bytes)); }

bool GpuSteps::Check(absl::Status status) const {
  if (status.ok()) return true;
  on_failure_(std::move(status));
  return false;
}

}  // namespace hcclx
