#include "hcomm/bootstrap/rendezvous_tree.h"

#include <fcntl.h>

#include <algorithm>

#include "base/text.h"

namespace hcclx::bootstrap {

wire::Rendezvous FailureMessage(HcclResult code, absl::string_view text) {
  wire::Rendezvous message;
  message.mutable_failure()->set_code(code);
  message.mutable_failure()->set_text(std::string(text));
  return message;
}

absl::Status StatusOf(const wire::Failure& failure) {
  const int32_t code = failure.code();
  return Error(code > 0 && code < HCCL_E_RESERVED ? static_cast<HcclResult>(code) : HCCL_E_NETWORK,
               Printable(failure.text()));
}

absl::Status Children::Await(uint32_t index, uint32_t size, std::span<const Fd* const> listeners,
                             transport::AccessPolicy policy) {
  const uint64_t first = kFanOut * (uint64_t{index} + 1);
  if (first >= size) return absl::OkStatus();
  awaited_ = std::min<uint64_t>(size - first, kFanOut);
  acceptor_.emplace(reactor_, std::move(policy), std::bind_front(&Children::Admit, this),
                    handlers_.on_exhausted);
  for (const Fd* listener : listeners) {
    if (!*listener) continue;
    Fd copy = Fd::Open([&] { return fcntl(listener->get(), F_DUPFD_CLOEXEC, 0); });
    if (!copy) return SystemError("cannot listen for other ranks");
    acceptor_->Serve(std::move(copy));
  }
  return absl::OkStatus();
}

void Children::Admit(const transport::Hello& hello, Fd socket) {
  if (hello.purpose != transport::Hello::kRendezvous) return;
  auto connection = transport::FramedConnection::Adopt(
      reactor_, std::move(socket),
      {.on_frame = std::bind_front(&Children::OnFrame, this),
       .on_close = [this](transport::FramedConnection& from, const absl::Status&) {
         OnClose(from);
       }});
  children_[connection.get()].connection = connection;
}

void Children::OnFrame(transport::FramedConnection& from, const std::string& frame) {
  wire::Rendezvous message;
  if (answered_ || !message.ParseFromString(frame)) return;
  if (std::string& name = children_.at(&from).name; name.empty() && message.has_attached()) {
    name = message.attached().name();
    from.Send(greeting_);
    if (--awaited_ == 0) acceptor_.reset();
  }
  handlers_.on_message(message);
}

void Children::OnClose(transport::FramedConnection& from) {
  const std::string name = children_.extract(&from).mapped().name;
  if (answered_ || name.empty()) return;
  handlers_.on_message(FailureMessage(HCCL_E_REMOTE, name + " died during start-up"));
}

void Children::Greet(const std::string& frame) {
  greeting_ = frame;
  for (const auto& [connection, child] : children_) {
    if (!child.name.empty()) connection->Send(frame);
  }
}

void Children::Answer(const std::string& frame) {
  if (std::exchange(answered_, true)) return;
  acceptor_.reset();
  for (const auto& [connection, child] : children_) connection->Send(frame);
}

bool Children::flushed() const {
  return std::ranges::all_of(children_, [](const auto& child) { return child.first->flushed(); });
}

}  // namespace hcclx::bootstrap
