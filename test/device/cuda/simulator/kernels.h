#pragma once

#include "device/cuda/kernel.h"

namespace hcclx::simulator {

// Runs the real kernel's source on the CPU, one GPU thread after another.
void RunKernel(int type, unsigned blocks, unsigned threads,
               const device::cuda::ReduceArguments& arguments);

}  // namespace hcclx::simulator
