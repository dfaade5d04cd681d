// Runs tensor code so that its bits do not depend on the program's floating-point mode.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>

#include <future>

#include "base/float_mode.h"
#include "base/lifetime.h"
#include "plugin/torch/interpreter.h"
#include "plugin/torch/thread_pool.h"

namespace hcclx::pytorch {

// Steps run on any thread, so they must not depend on its grad mode or inference mode.
using BelowAutograd = at::AutoDispatchBelowADInplaceOrView;

// `function` computes on about as many elements as `tensor` has.
//
// Each thread has intra-op threads of its own, which keep the mode that they were created in. So
// work that ATen may share out goes to threads that have never computed in another mode.
inline void InDefaultFloatMode(const at::Tensor& tensor, const std::function<void()>& function) {
  struct ArithmeticPool : ThreadPool {};
  const auto run = [&] {
    const DefaultFloatMode mode;
    const BelowAutograd guard;
    function();
  };
  const int64_t reals = tensor.numel() * (tensor.is_complex() ? 2 : 1);
  const bool serial = reals < at::internal::GRAIN_SIZE && !tensor.is_sparse();
  if (serial || !tensor.is_cpu() || at::get_num_threads() == 1) return run();
  const auto task = std::make_shared<std::packaged_task<void()>>(run);
  std::future<void> result = task->get_future();
  const WithoutGil unlocked;
  ProcessWide<ArithmeticPool>().Run([task] { (*task)(); });
  result.get();
}

// A copy between types rounds.
inline void Copy(const at::Tensor& to, const at::Tensor& from) {
  if (to.scalar_type() == from.scalar_type()) {
    to.copy_(from);
  } else {
    InDefaultFloatMode(to, [&] { to.copy_(from); });
  }
}

}  // namespace hcclx::pytorch
