#include "transport/dma/gpu_dma_link.h"

#include <cstring>

#include "transport/device/gpu_imports.h"
#include "transport/device/gpu_memory.h"
#include "transport/dma/ring_link.h"

namespace hcclx {
namespace {

// Even a staged payload is a loan: a slot on a card, unlike one in a memfd, ends with its owner.
class GpuDmaLink final : public RingLink {
 public:
  GpuDmaLink(LinkConnector& connector, const LinkSpec& spec)
      : RingLink(connector, spec, 0), gpu_(*spec.gpu), peer_process_(spec.peer.process) {}

  bool Send(const Signature& signature, std::span<const std::byte> data, Loan loan) override {
    if (!NextCellIsFree()) return false;
    Places places;
    if (!data.empty()) {
      // A GPU's memory cannot be taken back from a process that has stopped while writing it.
      if (loan.reply != nullptr && handshake_.peer_arena() == nullptr)
        places.reply = PlaceOf(loan.reply, data.size());
      if (loan.data) places.data = PlaceOf(data.data(), data.size());
      if (places.data.id == 0) {
        std::byte* slot = Reserve(data.size());
        if (slot == nullptr || !Check(gpu_.Copy(slot, data.data(), data.size()))) return false;
        places.data = TakeReservedSlot();
      }
    }
    if (failed()) return false;
    Publish(signature, data.size(), places);
    return true;
  }

  // The first free slot is used, so that the others rarely need to exist.
  std::byte* Reserve(size_t bytes) override {
    if (!NextCellIsFree()) return nullptr;
    if (bytes == 0) return next_cell().data.data();
    reserved_ = std::ranges::find_if(slots_, [&](const Slot& slot) { return Released(slot.user); });
    if (reserved_ == slots_.end() || !Check(reserved_->buffer.Fit(gpu_, bytes))) return nullptr;
    reserved_->place = PlaceOf(reserved_->buffer.data(), bytes);
    return failed() ? nullptr : reserved_->buffer.data();
  }

  void Commit(const Signature& signature, size_t bytes, bool replied) override {
    Publish(signature, bytes, {.data = replied || bytes == 0 ? SharedPlace() : TakeReservedSlot()});
  }

  const Message* Peek(const Signature& /*expected*/, std::span<std::byte> /*into*/) override {
    const Cell* cell = failed() ? nullptr : PeekCell();
    if (cell == nullptr) return nullptr;
    Places places;
    std::memcpy(&places, cell->data.data(), sizeof(places));
    message_ = {.signature = cell->signature,
                .bytes = cell->bytes,
                .data = AddressOf(places.data, cell->bytes, open_data_),
                .reply = AddressOf(places.reply, cell->bytes, open_reply_),
                .on_loan = places.data.id != 0};
    if (cell->bytes == 0) message_.data = cell->data.data();
    return failed() ? nullptr : &message_;
  }

  void Release(bool /*replied*/) override {
    open_data_ = open_reply_ = nullptr;
    ReleaseCell();
  }

  bool Abort() override {
    open_data_ = open_reply_ = nullptr;
    return RingLink::Abort();
  }

  // Another process only reads, from blocks that last while it has them open.
  bool DetachPeer() override { return detached_ = handshake_.peer_arena() != nullptr; }

 private:
  // A cell's contents.
  struct Places {
    SharedPlace data;
    SharedPlace reply;
  };
  static_assert(sizeof(Places) <= kInlineBytes);

  struct Slot {
    GpuBuffer buffer;
    SharedPlace place;
    uint64_t user = 0;  // The number of the last message staged here.
  };

  SharedPlace TakeReservedSlot() {
    reserved_->user = sent_ + 1;
    return reserved_->place;
  }

  void Publish(const Signature& signature, size_t bytes, const Places& places) {
    std::memcpy(next_cell().data.data(), &places, sizeof(places));
    PublishCell(next_cell(), signature, bytes, Payload::kInline);
    if (places.data.id != 0) last_loan_ = sent_;
  }

  // A thread can reach any of our memory, and a process what we allocated on the card.
  SharedPlace PlaceOf(const std::byte* data, size_t bytes) {
    if (handshake_.peer_arena() == nullptr) {
      return {.id = 1, .offset = reinterpret_cast<uintptr_t>(data)};
    }
    const absl::StatusOr<SharedPlace> place = ShareGpuMemory(data, bytes);
    return Check(place.status()) ? *place : SharedPlace();
  }

  std::byte* AddressOf(const SharedPlace& place, size_t bytes, std::shared_ptr<std::byte>& open) {
    if (place.id == 0) return nullptr;
    if (handshake_.peer_arena() == nullptr) {
      return reinterpret_cast<std::byte*>(place.offset);  // NOLINT(performance-no-int-to-ptr)
    }
    const absl::StatusOr<std::shared_ptr<std::byte>> address = Import(place, bytes);
    // A peer that has given up may free what it lent. Borrow then refuses the message.
    if (theirs_->aborted.load()) return nullptr;
    if (!Check(address.status())) return nullptr;
    if (*address == nullptr) Check(Error(HCCL_E_MEMORY, "the peer freed a buffer during the call"));
    return (open = *address).get();
  }

  absl::StatusOr<std::shared_ptr<std::byte>> Import(const SharedPlace& place, size_t bytes) {
    if (!imports_) {
      HCCLX_ASSIGN_OR_RETURN(imports_,
                             GpuImports::Of(peer_process_, handshake_.peer_arena()->fd(), gpu_));
    }
    return imports_->Open(place, bytes);
  }

  Gpu& gpu_;
  const uint64_t peer_process_;
  std::array<Slot, kSlotDepth> slots_;
  Slot* reserved_ = nullptr;
  std::shared_ptr<GpuImports> imports_;
  // The current message's blocks stay open even if a peer that has given up frees them.
  std::shared_ptr<std::byte> open_data_, open_reply_;
};

}  // namespace

std::unique_ptr<Link> ConnectGpuDma(LinkConnector& connector, const LinkSpec& spec) {
  return std::make_unique<GpuDmaLink>(connector, spec);
}

}  // namespace hcclx
