#include "hcomm/context/binding.h"

#include "transport/device/gpu.h"

namespace hcclx {

absl::StatusOr<Binding> Binding::OfThisThread() {
  HCCLX_ASSIGN_OR_RETURN(std::shared_ptr<Context> context, CurrentContext());
  return Binding(std::move(context));
}

absl::StatusOr<ScopedBinding> ScopedBinding::Enter(const Binding& binding) {
  return ScopedBinding(binding);
}

ScopedBinding::ScopedBinding(const Binding& binding)
    : own_(std::exchange(ThisThreadsBinding(), {binding.context(), std::nullopt})) {
  if (binding.gpu() != nullptr) own_cuda_context_ = SwapCudaContext(binding.gpu()->context());
}

ScopedBinding::~ScopedBinding() {
  if (!own_) return;
  ThisThreadsBinding() = *std::move(own_);
  if (own_cuda_context_) SwapCudaContext(*own_cuda_context_);
}

}  // namespace hcclx
