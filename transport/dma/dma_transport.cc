#include "transport/dma/dma_transport.h"

#include <algorithm>
#include <array>

#include "base/copy.h"
#include "transport/device/arena.h"
#include "transport/dma/gpu_dma_link.h"
#include "transport/dma/ring_link.h"

namespace hcclx {
namespace {

// Below this, copying is quicker than waiting for the loan to come back.
constexpr size_t kSmallestLoan = 512;
constexpr uint8_t kNoSlot = 0xff;
constexpr uint64_t kNowhere = ~uint64_t{0};
// As the place for a reply: over the staged message, whose cache lines the peer holds by then.
constexpr uint64_t kSameSlot = kNowhere - 1;

class DmaLink final : public RingLink {
 public:
  DmaLink(Switchboard& switchboard, const LinkSpec& spec)
      : RingLink(switchboard, spec, 2 * (kSlotDepth * spec.slot_bytes)),
        slot_bytes_(spec.slot_bytes) {}

  bool Send(const Signature& signature, std::span<const std::byte> data, Loan loan) override {
    if (!NextCellIsFree()) return false;
    Cell& cell = next_cell();
    if (data.size() <= kInlineBytes) {
      Copy(cell.data.data(), data.data(), data.size(), Stores::kCached);
      Publish(cell, signature, data.size(), Payload::kInline);
      return true;
    }
    return SendLong(cell, signature, data, data.size() < kSmallestLoan ? Loan() : loan);
  }

  [[gnu::noinline]] bool SendLong(Cell& cell, const Signature& signature,
                                  std::span<const std::byte> data, Loan loan) {
    const uint64_t lent = loan.data ? PlaceOf(data.data(), data.size()) : kNowhere;
    if (lent == kNowhere) {
      std::byte* slot = FreeSlot(data.size());
      if (slot == nullptr) return false;
      PrefetchingCopy(slot, data.data(), data.size());
    } else {
      last_loan_ = sent_ + 1;
    }
    cell.places = {lent, loan.reply == nullptr ? kNowhere : PlaceOf(loan.reply, data.size())};
    if (lent == kNowhere && loan.reply != nullptr && cell.places.reply == kNowhere) {
      cell.places.reply = kSameSlot;
      slots_[next_slot_].invited = true;
    }
    Publish(cell, signature, data.size(), lent == kNowhere ? Payload::kStaged : Payload::kLent);
    return true;
  }

  std::byte* Reserve(size_t bytes) override {
    if (!NextCellIsFree()) return nullptr;
    return bytes <= kInlineBytes ? next_cell().data.data() : FreeSlot(bytes);
  }

  void Commit(const Signature& signature, size_t bytes, bool replied) override {
    Cell& cell = next_cell();
    if (bytes <= kInlineBytes) return Publish(cell, signature, bytes, Payload::kInline);
    cell.places = {kNowhere, kNowhere};
    const Payload reply = borrowed_slot_ == kNoSlot ? Payload::kReplied : Payload::kInYourSlot;
    Publish(cell, signature, bytes, replied ? reply : Payload::kStaged);
  }

  const Message* Peek(const Signature& /*expected*/, std::span<std::byte> /*into*/) override {
    const Cell* cell = PeekCell();
    if (cell == nullptr) return nullptr;
    message_ = {.signature = cell->signature, .bytes = cell->bytes, .data = cell->data.data()};
    return cell->payload == Payload::kInline || Locate(*cell) ? &message_ : nullptr;
  }

  bool Release(bool replied) override {
    if (replied && borrowed_slot_ != kNoSlot) {
      std::atomic<uint32_t>& replies = mine_->replies[borrowed_slot_];
      replies.store(replies.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }
    if (const Cell& cell = oldest_cell(); cell.payload == Payload::kInYourSlot) {
      ++slots_[cell.slot].replies_read;
    }
    return ReleaseCell();
  }

 private:
  struct Slot {
    uint64_t user = 0;  // The number of the last message staged here.
    size_t populated = 0;
    bool invited = false;  // The peer may have left a reply here.
    uint32_t replies_read = 0;
  };

  std::byte* SlotAt(size_t side, size_t slot) const {
    return handshake_.memory() + kControlBytes + (side * kSlotDepth + slot) * slot_bytes_;
  }

  bool IsFree(size_t index) {
    Slot& slot = slots_[index];
    if (!Released(slot.user)) return false;
    if (slot.invited) {
      slot.invited = theirs_->replies[index].load(std::memory_order_relaxed) != slot.replies_read;
    }
    return !slot.invited;
  }

  // The first free one, so that few slots take up the cache. But learning whether a slot has just
  // been released is a cache miss, so short messages take the slots in turn.
  std::byte* FreeSlot(size_t bytes) {
    if (bytes >= kPage) next_slot_ = 0;
    for (uint32_t tried = 1; !IsFree(next_slot_); next_slot_ = (next_slot_ + 1) % kSlotDepth) {
      if (tried++ == kSlotDepth) return nullptr;
    }
    Slot& slot = slots_[next_slot_];
    std::byte* memory = SlotAt(side_, next_slot_);
    if (bytes > slot.populated) [[unlikely]] {
      if (!Check(Populate(memory, bytes))) return nullptr;
      slot.populated = (bytes + kPage - 1) / kPage * kPage;
    }
    return memory;
  }

  void Publish(Cell& cell, const Signature& signature, size_t bytes, Payload payload) {
    cell.slot = payload == Payload::kInYourSlot ? borrowed_slot_ : next_slot_;
    PublishCell(cell, signature, bytes, payload);
    if (payload == Payload::kStaged) {
      slots_[next_slot_].user = sent_;
      next_slot_ = (next_slot_ + 1) % kSlotDepth;
    }
  }

  // A thread can reach any of our memory, and a process what lies in our arena.
  uint64_t PlaceOf(const std::byte* data, size_t bytes) const {
    if (handshake_.peer_arena() == nullptr) return reinterpret_cast<uintptr_t>(data);
    return ArenaOffsetOf(data, bytes).value_or(kNowhere);
  }

  std::byte* AddressOf(uint64_t place, size_t bytes) {
    if (handshake_.peer_arena() == nullptr) {
      return reinterpret_cast<std::byte*>(place);  // NOLINT(performance-no-int-to-ptr)
    }
    if (place + bytes > peer_memory_.size()) [[unlikely]] {
      const auto prefix = handshake_.peer_arena()->Prefix(place + bytes);
      if (!Check(prefix.status())) return nullptr;
      peer_memory_ = *prefix;
    }
    return peer_memory_.data() + place;
  }

  [[gnu::noinline]] bool Locate(const Cell& cell) {
    const bool lent = cell.payload == Payload::kLent;
    message_.data = nullptr;
    if (cell.payload == Payload::kStaged) message_.data = SlotAt(1 - side_, cell.slot);
    if (lent) message_.data = AddressOf(cell.places.data, cell.bytes);
    if (cell.payload == Payload::kInYourSlot) message_.data = SlotAt(side_, cell.slot);
    borrowed_slot_ = cell.places.reply == kSameSlot ? cell.slot : kNoSlot;
    if (borrowed_slot_ != kNoSlot) {
      message_.reply = SlotAt(1 - side_, cell.slot);
      return true;
    }
    if (cell.places.reply != kNowhere) message_.reply = AddressOf(cell.places.reply, cell.bytes);
    message_.on_loan = lent || message_.reply != nullptr;
    return !failed();
  }

  uint8_t next_slot_ = 0;
  uint8_t borrowed_slot_ = kNoSlot;  // The peer's slot that the latest reply belongs in.
  std::array<Slot, kSlotDepth> slots_;
  std::span<std::byte> peer_memory_;
  const size_t slot_bytes_;
};

}  // namespace

std::unique_ptr<Link> DmaTransport::Connect(Switchboard& switchboard, const LinkSpec& spec) const {
  if (spec.gpu != nullptr) return ConnectGpuDma(switchboard, spec);
  return std::make_unique<DmaLink>(switchboard, spec);
}

}  // namespace hcclx
