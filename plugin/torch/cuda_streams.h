// Orders an operation on CUDA tensors against PyTorch's streams. It uses PyTorch's interface
// to any accelerator, so the extension builds without CUDA's headers.
//
// An operation holds its tensors until the GPU has finished with them, and only then is done. So
// the caching allocator cannot reuse one early, and any stream may use the results after a wait.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>

#include "plugin/torch/cuda_driver.h"
#include "plugin/torch/op_queue.h"

namespace hcclx::pytorch {

// Where the tensors of one call are. An empty one may be anywhere.
inline c10::Device DeviceOf(at::TensorList inputs, at::TensorList outputs) {
  std::optional<c10::Device> device;
  for (const at::TensorList list : {inputs, outputs}) {
    for (const at::Tensor& tensor : list) {
      if (!tensor.defined() || tensor.numel() == 0) continue;
      TORCH_CHECK_VALUE(tensor.device() == device.value_or(tensor.device()),
                        "hcclx: the tensors of one call must be on one device, not on ", *device,
                        " and ", tensor.device());
      device = tensor.device();
    }
  }
  if (!device || !device->is_cuda()) return c10::kCPU;
  TORCH_CHECK_VALUE(UsesGpu(), "hcclx takes a tensor on ", *device,
                    " only if HCCLX_DEVICE=cuda is set before the first group is made");
  if (device->index() != RuntimeGpu()) {
    TORCH_WARN_ONCE("hcclx works on cuda:", RuntimeGpu(), " in this process, so a tensor on ",
                    *device, " is slower; pass device_id to init_process_group");
  }
  return *device;
}

// A step that ends when the GPU has done what the caller's current stream holds now.
inline Operation::Step AwaitCurrentStream(c10::Device device, Milliseconds timeout) {
  // Using an event selects the thread's earlier device afterwards. On a new thread that would make
  // a context on GPU 0, hence the guards.
  const auto destroy = [device](const c10::Event* event) {
    const c10::DeviceGuard guard(device);
    delete event;
  };
  const c10::DeviceGuard recording(device);
  const std::shared_ptr<c10::Event> event(new c10::Event(device.type()), destroy);
  event->record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return [device, event, deadline = DeadlineAfter(timeout)](HcclComm comm, aclrtStream) {
    // An idle stream takes microseconds to reach the event, and being tried again takes a sleep.
    constexpr std::chrono::microseconds kSpinFor{20};
    const c10::DeviceGuard guard(device);
    const ScopedRelaxedCapture relaxed;
    const Clock::time_point start = Clock::now();
    do {
      if (event->query()) return StepResult::kFinished;
    } while (Clock::now() < start + kSpinFor);
    CheckAsyncError(comm);
    if (start < deadline) return StepResult::kRetry;
    // Later operations must not take this one's place in the order.
    api.HcclxCommAbort(comm);
    Fail("the CUDA stream did not reach the operation within the group's timeout");
  };
}

// A stream on which nothing queues behind the program's work. PyTorch's pools will not do: they
// hand the same few streams to every caller.
inline c10::Stream SideStream(c10::Device gpu) {
  static std::mutex mutex;
  static auto& streams = *new std::map<c10::DeviceIndex, void*>;
  const std::lock_guard lock(mutex);
  void*& stream = streams[gpu.index()];
  if (stream == nullptr) {
    constexpr unsigned kNonBlocking = 1;
    const ScopedRestoreContext restore;
    void* context = nullptr;
    int lowest = 0, highest = 0;
    cuda_driver.cuDevicePrimaryCtxRetain(&context, gpu.index());
    cuda_driver.cuCtxSetCurrent(context);
    cuda_driver.cuCtxGetStreamPriorityRange(&lowest, &highest);
    if (const int error = cuda_driver.cuStreamCreateWithPriority(&stream, kNonBlocking, highest)) {
      Fail(c10::str("CUDA cannot create a stream on ", gpu, ": error ", error));
    }
  }
  // As in torch.cuda.ExternalStream, the handle is the id.
  return c10::Stream(c10::Stream::UNSAFE, gpu, reinterpret_cast<c10::StreamId>(stream));
}

// Runs tensor code to its end.
inline void ComputeOn(c10::Device device, const std::function<void()>& function) {
  if (!device.is_cuda()) return function();
  const c10::StreamGuard guard(SideStream(device));
  const ScopedRelaxedCapture relaxed;
  function();
  guard.current_stream().synchronize();
}

}  // namespace hcclx::pytorch
