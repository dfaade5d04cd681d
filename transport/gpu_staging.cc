#include "transport/transport.h"

#include <cstring>

#include "base/log.h"
#include "device/gpu.h"

namespace hcclx::transport {
namespace {

class StagedLink final : public Link {
 public:
  StagedLink(std::unique_ptr<Link> link, const LinkSpec& spec)
      : gpu_(*spec.gpu), slot_bytes_(spec.slot_bytes), link_(std::move(link)) {}

  bool Open() override { return Note(link_->Open()); }

  bool Send(const Signature& signature, std::span<const std::byte> data,
            const ZeroCopy& /*zero_copy*/) override {
    std::byte* staged = Reserve(data.size());
    if (staged == nullptr || !Check(gpu_.Copy(staged, data.data(), data.size()))) return false;
    Commit(signature, data.size(), /*replied=*/false);
    return true;
  }

  std::byte* Reserve(size_t /*bytes*/) override {
    return Note(link_->Reserve(0) != nullptr) ? Pinned(outgoing_) : nullptr;
  }

  // Reserve has found a free slot. The link copies whatever it cannot send at once.
  void Commit(const Signature& signature, size_t bytes, bool /*replied*/) override {
    Note(link_->Send(signature, {outgoing_.data(), bytes}, {}));
  }

  const Message* Peek(const Signature& expected, std::span<std::byte> into) override {
    if (message_.data != nullptr) return &message_;
    std::byte* staged = Pinned(incoming_);
    if (staged == nullptr) return nullptr;
    // Most tiles are full, and one of the guessed size arrives in place.
    const Message* message =
        link_->Peek(expected, {staged, into.empty() ? slot_bytes_ : into.size()});
    if (!Note(message != nullptr)) return nullptr;
    if (message->data != staged) std::memcpy(staged, message->data, message->bytes);
    message_ = {.signature = message->signature, .bytes = message->bytes, .data = staged};
    return &message_;
  }

  void Release(bool /*replied*/) override {
    message_ = {};
    link_->Release(/*replied=*/false);
  }

  uint64_t SendPosition() const override { return link_->SendPosition(); }
  bool Flush(uint64_t position) override { return Note(link_->Flush(position)); }
  bool needs_polling() const override { return link_->needs_polling(); }
  const Traffic& traffic() const override { return link_->traffic(); }

 private:
  // Makes the link's failure this one's.
  bool Note(bool succeeded) {
    if (!succeeded) Check(link_->failure());
    return succeeded;
  }

  std::byte* Pinned(device::DeviceBuffer& buffer) {
    return Check(buffer.Fit(gpu_, slot_bytes_, device::MemorySpace::kPinned)) ? buffer.data()
                                                                              : nullptr;
  }

  device::Gpu& gpu_;
  const size_t slot_bytes_;
  device::DeviceBuffer outgoing_;
  device::DeviceBuffer incoming_;
  Message message_;
  const std::unique_ptr<Link> link_;
};

}  // namespace

std::unique_ptr<Link> StageForGpu(std::unique_ptr<Link> link, const LinkSpec& spec) {
  Log(LogLevel::kDebug, "the link to rank ", spec.peer.rank,
      " of the job stages GPU memory in pinned host memory");
  return std::make_unique<StagedLink>(std::move(link), spec);
}

}  // namespace hcclx::transport
