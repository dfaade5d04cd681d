// The steps of sends and receives.
#pragma once

#include <map>
#include <mutex>

#include "plugin/torch/op_builder.h"

namespace hcclx::pytorch {

// What a rank has sent to itself and not yet received. The runtime pairs such messages only within
// one batch, but PyTorch starts those of a batch one by one.
class SelfMessages {
 public:
  void Put(int tag, at::Tensor copy) {
    const std::lock_guard lock(mutex_);
    messages_.emplace(tag, std::move(copy));
  }

  // The oldest with this tag, or an undefined tensor.
  at::Tensor Take(int tag) {
    const std::lock_guard lock(mutex_);
    const auto oldest = messages_.lower_bound(tag);
    if (oldest == messages_.end() || oldest->first != tag) return {};
    return std::move(messages_.extract(oldest).mapped());
  }

  void Clear() {
    const std::lock_guard lock(mutex_);
    messages_.clear();
  }

 private:
  std::mutex mutex_;
  std::multimap<int, at::Tensor> messages_;
};

// The runtime drops an empty message, but PyTorch's arrives and has a sender. It takes one byte.
inline Buffer NonEmpty(Buffer data) {
  return data.count() > 0 ? std::move(data) : Buffer(at::empty({1}, at::kByte).zero_());
}

inline std::string MessageLabel(const at::Tensor& tensor) {
  return tensor.numel() == 0 ? "empty" : TypeLabel(tensor);
}

inline void Send(OpBuilder& builder, const at::Tensor& tensor, int peer, int tag,
                 const std::shared_ptr<SelfMessages>& self) {
  if (peer == builder.rank()) {
    CheckStrided(tensor);
    const Buffer copy = builder.CopyOf(tensor, tensor.scalar_type());
    return builder.Compute([=] { self->Put(tag, copy.tensor); });
  }
  builder.Call(MessageLabel(tensor), [=, data = NonEmpty(builder.Read(tensor))](auto... where) {
    return api.HcclxSend(data.input(), data.count(), data.type, peer, tag, where...);
  });
}

inline void CopySelfMessage(const at::Tensor& to, const at::Tensor& sent, int tag) {
  if (to.numel() == 0 && sent.numel() == 0) return;
  if (to.numel() != sent.numel() || to.scalar_type() != sent.scalar_type()) {
    Fail(c10::str("this rank sent itself ", sent.numel(), " ", TypeName(sent.scalar_type()),
                  " with tag ", tag, ", but expected ", to.numel(), " ",
                  TypeName(to.scalar_type())));
  }
  const BelowAutograd guard;
  ComputeOn(to.device(), [&] { to.copy_(sent.view(to.sizes())); });
}

// If `*peer` is negative, takes the first message to come, and sets it to the sender.
inline void Receive(OpBuilder& builder, const at::Tensor& tensor,
                    const std::shared_ptr<int32_t>& peer, int tag, Milliseconds timeout,
                    const std::shared_ptr<SelfMessages>& self) {
  const int rank = builder.rank();
  const Buffer out = builder.Write(tensor);
  if (const bool any = *peer < 0; any || *peer == rank) {
    builder.Add([=, deadline = DeadlineAfter(timeout)](HcclComm comm, aclrtStream) {
      if (const at::Tensor sent = self->Take(tag); sent.defined()) {
        CopySelfMessage(out.tensor, sent, tag);
        *peer = rank;
        return StepResult::kFinished;
      }
      if (any) {
        Check(api.HcclxProbe(comm, tag, peer.get()));
        if (*peer >= 0) return StepResult::kFinished;
      } else {
        CheckAsyncError(comm);
      }
      if (Clock::now() < deadline) return StepResult::kRetry;
      Fail(c10::str(any ? "no rank sent a" : "this rank sent itself no", " message with tag ", tag,
                    " within the group's timeout"));
    });
  }
  builder.Call(MessageLabel(tensor), [=, data = NonEmpty(out)](auto... where) {
    if (*peer == rank) return HCCL_SUCCESS;
    return api.HcclxRecv(data.output(), data.count(), data.type, *peer, tag, where...);
  });
}

}  // namespace hcclx::pytorch
