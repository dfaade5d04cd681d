#include "transport/dma/dma_transport.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/copy.h"
#include "transport/device/arena.h"
#include "transport/device/free_space.h"
#include "transport/dma/gpu_dma_link.h"
#include "transport/dma/ring_link.h"

namespace hcclx {
namespace {

// Below this, two copies are quicker than a system call.
constexpr size_t kSmallestPrivateLoan = 128 << 10;
constexpr uint8_t kNoSlot = 0xff;
// Follows the slots. A lent message that cannot be read where it lies is copied here.
constexpr size_t kInbox = kSlotDepth;

// A place is an offset in its owner's arena, an address between threads, or one of these.
constexpr uint64_t kNowhere = ~uint64_t{0};
// For a reply: over the staged message, whose cache lines the peer holds by then.
constexpr uint64_t kSameSlot = kNowhere - 1;
constexpr uint64_t kInMyInbox = kNowhere - 2;
// Added to an address that only the kernel can reach for the peer.
constexpr uint64_t kPrivate = uint64_t{1} << 62;

bool IsPrivate(uint64_t place) { return place >> 62 == 1; }

class DmaLink final : public RingLink {
 public:
  DmaLink(LinkConnector& connector, const LinkSpec& spec)
      : RingLink(connector, spec, 2 * (kInbox + 1) * spec.slot_bytes),
        slot_bytes_(spec.slot_bytes),
        process_(spec.self.process) {}

  bool Open() override { return mine_ != nullptr || OpenFirst(); }

  bool Send(const Signature& signature, std::span<const std::byte> data, Loan loan) override {
    if (!NextCellIsFree()) return false;
    Cell& cell = next_cell();
    if (data.size() <= kInlineBytes) {
      Copy(cell.data.data(), data.data(), data.size(), Stores::kCached);
      PublishCell(cell, signature, data.size(), Payload::kInline);
      return true;
    }
    return SendLong(cell, signature, data, loan);
  }

  std::byte* Reserve(size_t bytes) override {
    if (!NextCellIsFree()) return nullptr;
    return bytes <= kInlineBytes ? next_cell().data.data() : FreeSlot(bytes);
  }

  void Commit(const Signature& signature, size_t bytes, bool replied) override {
    Cell& cell = next_cell();
    if (bytes <= kInlineBytes) return PublishCell(cell, signature, bytes, Payload::kInline);
    cell.places = {kNowhere, kNowhere};
    const Payload reply = borrowed_slot_ == kNoSlot ? Payload::kReplied : Payload::kInYourSlot;
    Publish(cell, signature, bytes, replied ? reply : Payload::kStaged);
  }

  const Message* Peek(const Signature& expected, std::span<std::byte> into) override {
    const Cell* cell = PeekCell();
    if (cell == nullptr) return nullptr;
    // Field by field, because GCC would build a whole Message on the stack and stall copying it.
    message_.signature = cell->signature;
    message_.bytes = cell->bytes;
    message_.data = cell->data.data();
    message_.reply = nullptr;
    message_.on_loan = false;
    return cell->payload == Payload::kInline || Locate(*cell, expected, into) ? &message_ : nullptr;
  }

  void Release(bool replied) override {
    if (replied && borrowed_slot_ != kNoSlot) {
      std::atomic<uint32_t>& replies = mine_->replies[borrowed_slot_];
      replies.store(replies.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
    }
    if (const Cell& cell = oldest_cell(); cell.payload == Payload::kInYourSlot) {
      ++slots_[cell.slot].replies_read;
    }
    fetch_.to = nullptr;
    ReleaseCell();
  }

  bool Settle(uint64_t mark) override {
    if (errands_until_ != 0) [[unlikely]] {
      RunErrand();
    }
    return Released(mark);
  }

  // A thread cannot be stopped apart from its process, and uses our addresses rather than the file.
  bool DetachPeer() override {
    if (handshake_.peer_arena() == nullptr) return false;
    // The peer is in the middle of one access: to reply to its oldest message, or for an errand.
    const uint64_t released = theirs_->released.load();
    const auto& [number, reply] = replies_[released % kCells];
    absl::Status status;
    if (number == released + 1) status.Update(ArenaDetach(reply));
    if (mine_->errand.state() == Errand::State::kClaimed && fetch_.shared) {
      status.Update(ArenaDetach({fetch_.to + fetch_.begin, fetch_.to + fetch_.end}));
    }
    return detached_ = status.ok() || handshake_.PeerHasExited();
  }

 private:
  struct Slot {
    uint64_t user = 0;  // The number of the last message staged here.
    size_t populated = 0;
    bool invited = false;  // The peer may have left a reply here.
    uint32_t replies_read = 0;
  };

  // The copying of the oldest message, where that is the link's work.
  struct Fetch {
    std::byte* to = nullptr;  // Null before it starts.
    uint32_t begin = 0;       // The sender has been asked for this part.
    uint32_t end = 0;
    bool shared = false;  // `to` is the program's memory, and the sender may write it.
    bool unreadable = false;
  };

  [[gnu::noinline]] bool OpenFirst() {
    if (!RingLink::Open()) return false;
    mine_->passport = {process_, reinterpret_cast<uintptr_t>(&mine_->passport)};
    kernel_ = KernelCopier(handshake_.peer_pid(), theirs_->passport);
    return true;
  }

  // ---- Sending

  [[gnu::noinline]] bool SendLong(Cell& cell, const Signature& signature,
                                  std::span<const std::byte> data, Loan loan) {
    const size_t bytes = data.size();
    // The kernel is slow to read main memory, so it beats staging only for a payload in the cache.
    const bool by_kernel = loan.copier != Copier::kReceiver && loan.stores == Stores::kCached &&
                           bytes >= kSmallestPrivateLoan;
    const uint64_t lent = loan.data ? ReadablePlaceOf(data, by_kernel) : kNowhere;
    if (lent == kNowhere) {
      std::byte* slot = FreeSlot(bytes);
      if (slot == nullptr) return false;
      Stage(slot, data.data(), bytes);
    } else {
      last_loan_ = sent_ + 1;
      lent_[sent_ % kCells] = data.data();
      if (loan.copier != Copier::kReceiver) errands_until_ = last_loan_;
    }
    uint64_t reply = kNowhere;
    if (loan.reply != nullptr) {
      reply = WritablePlaceOf({loan.reply, bytes}, loan.output);
      if (reply != kNowhere) replies_[sent_ % kCells] = {sent_ + 1, {loan.reply, bytes}};
      if (lent == kNowhere && reply == kNowhere) {
        reply = kSameSlot;
        slots_[next_slot_].invited = true;
      }
    }
    cell.places = {lent, reply, loan.copier, loan.stores};
    Publish(cell, signature, bytes, lent == kNowhere ? Payload::kStaged : Payload::kLent);
    return true;
  }

  [[gnu::noinline]] void RunErrand() {
    const Errand::Order* order = mine_->aborted.load() ? nullptr : theirs_->errand.Claim();
    if (order == nullptr) {
      if (Released(errands_until_)) errands_until_ = 0;
      return;
    }
    const Cell& cell = mine_->cells[order->cell];
    const auto data = std::span(lent_[order->cell] + order->begin, order->end - order->begin);
    if (order->place != kInMyInbox) {
      return theirs_->errand.Finish(
          WritePeer(order->place + order->begin, data, cell.places.stores));
    }
    kernel_.GiveUp();
    Stage(SlotAt(1 - side_, kInbox), data.data(), data.size());
    theirs_->errand.Finish(/*done=*/true);
  }

  std::byte* SlotAt(size_t side, size_t slot) const {
    return handshake_.memory() + kControlBytes + (side * (kInbox + 1) + slot) * slot_bytes_;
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
    return BackedSlot(next_slot_, bytes);
  }

  std::byte* BackedSlot(size_t index, size_t bytes) {
    Slot& slot = slots_[index];
    std::byte* memory = SlotAt(side_, index);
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
      // As with cells, for a next message that is like this one.
      if (bytes < kPage && KnownReleased(slots_[next_slot_].user)) {
        const std::byte* next = SlotAt(side_, next_slot_);
        for (size_t at = 0; at < bytes; at += kCacheLine) PrefetchForWriting(next + at);
      }
    }
  }

  // ---- The two ends' own memory

  // A thread can reach any of our memory, and a process what lies in our arena.
  uint64_t ReadablePlaceOf(std::span<const std::byte> data, bool by_kernel) const {
    const auto address = reinterpret_cast<uintptr_t>(data.data());
    if (handshake_.peer_arena() == nullptr) return address;
    by_kernel = by_kernel && kernel_.usable() && address < kPrivate;
    return ArenaOffsetOf(data.data(), data.size())
        .value_or(by_kernel ? kPrivate + address : kNowhere);
  }

  uint64_t WritablePlaceOf(std::span<const std::byte> part,
                           std::span<const std::byte> output) const {
    if (handshake_.peer_arena() == nullptr) return reinterpret_cast<uintptr_t>(part.data());
    return ArenaWritableOffsetOf(part, output).value_or(kNowhere);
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

  // False if the copy could not be made. Whether a loan was taken back, Borrow tells later too.
  bool ReadPeer(uint64_t place, std::span<std::byte> into, Stores stores) {
    if (into.empty() || !Borrow()) return true;
    const std::byte* from = IsPrivate(place) ? nullptr : AddressOf(place, into.size());
    Copy(into.data(), from, into.size(), stores);
    const bool read = IsPrivate(place) ? kernel_.Read(place - kPrivate, into) : from != nullptr;
    return !EndBorrowing() || read;
  }

  bool WritePeer(uint64_t place, std::span<const std::byte> data, Stores stores) {
    if (!Borrow()) return false;
    std::byte* to = AddressOf(place, data.size());
    if (to != nullptr) Copy(to, data.data(), data.size(), stores);
    return EndBorrowing() && to != nullptr;
  }

  // ---- Receiving

  [[gnu::noinline]] bool Locate(const Cell& cell, const Signature& expected,
                                std::span<std::byte> into) {
    const bool lent = cell.payload == Payload::kLent;
    std::byte* to = into.size() == cell.bytes && cell.signature == expected ? into.data() : nullptr;
    message_.data = nullptr;
    if (cell.payload == Payload::kStaged) {
      message_.data = SlotAt(1 - side_, cell.slot);
      // These misses then overlap with the caller's checks.
      for (size_t at = 0; at < std::min<size_t>(cell.bytes, kPrefetchBytes); at += kCacheLine) {
        __builtin_prefetch(message_.data + at);
      }
    }
    if (cell.payload == Payload::kInYourSlot) message_.data = TakeReply(cell, to);
    if (lent) {
      if (fetch_.to == nullptr) StartFetch(cell, to);
      if (failed() || (fetch_.to != nullptr && !Fetched(cell))) return false;
      message_.data = fetch_.to != nullptr ? fetch_.to : AddressOf(cell.places.data, cell.bytes);
    }
    const uint64_t reply = cell.places.reply;
    borrowed_slot_ = reply == kSameSlot ? cell.slot : kNoSlot;
    if (reply == kSameSlot) {
      message_.reply = SlotAt(1 - side_, cell.slot);
      return true;
    }
    if (reply != kNowhere) message_.reply = AddressOf(reply, cell.bytes);
    message_.on_loan = lent || message_.reply != nullptr;
    return !failed();
  }

  // The slot is about to be filled again, so its lines should come back for good.
  const std::byte* TakeReply(const Cell& cell, std::byte* to) {
    std::byte* slot = SlotAt(side_, cell.slot);
    if (prefetching_pays && fetch_.to == nullptr && to != nullptr) {
      CopyAndClaim(fetch_.to = to, slot, cell.bytes);
    }
    return fetch_.to == nullptr ? slot : fetch_.to;
  }

  // Does nothing if the caller can as well read the loan where it lies. `to` may be null.
  void StartFetch(const Cell& cell, std::byte* to) {
    const auto [lent, reply, copier, stores] = cell.places;
    // The sender writes whole pages only, which can be taken away from it.
    const auto address = reinterpret_cast<uintptr_t>(to);
    const uint64_t own_share = copier == Copier::kBoth ? cell.bytes / 2 : 0;
    const uint64_t begin = RoundUp(address + own_share, page_bytes_) - address;
    const uint64_t end =
        cell.bytes - std::min<uint64_t>((address + cell.bytes) % page_bytes_, cell.bytes);
    uint64_t place = kNowhere;
    if (to != nullptr && copier != Copier::kReceiver && begin < end) {
      place = WritablePlaceOf({to + begin, to + end}, {to, cell.bytes});
    }
    if (place == kNowhere && !IsPrivate(lent)) return;
    fetch_ = {.to = to != nullptr ? to : BackedSlot(kInbox, cell.bytes),
              .shared = place != kNowhere};
    if (fetch_.to == nullptr) return;
    if (fetch_.shared) PostErrand(cell, begin, end, place - begin);
    ReadPart(cell, 0, fetch_.begin);
    ReadPart(cell, fetch_.end, cell.bytes);
  }

  void ReadPart(const Cell& cell, size_t begin, size_t end) {
    if (!ReadPeer(cell.places.data + begin, {fetch_.to + begin, end - begin}, cell.places.stores)) {
      fetch_.unreadable = true;
    }
  }

  void PostErrand(const Cell& cell, uint32_t begin, uint32_t end, uint64_t place) {
    fetch_.begin = begin;
    fetch_.end = end;
    mine_->errand.Post({static_cast<uint32_t>(&cell - theirs_->cells.data()), begin, end, place});
  }

  // True once the whole message is at `fetch_.to`, or its sender has taken it back.
  bool Fetched(const Cell& cell) {
    if (fetch_.begin < fetch_.end) {
      if (errands_until_ != 0) RunErrand();
      // A sender that has not begun its half by now is busy with something else.
      const bool optional = fetch_.shared && cell.places.copier == Copier::kBoth;
      if (optional || theirs_->aborted.load()) mine_->errand.WithdrawIfUnclaimed();
      const Errand::State state = mine_->errand.state();
      if (state == Errand::State::kPosted || state == Errand::State::kClaimed) return false;
      if (state == Errand::State::kUndone) ReadPart(cell, fetch_.begin, fetch_.end);
      fetch_.begin = fetch_.end;
    }
    if (!fetch_.unreadable) return true;
    // The kernel has refused, but the sender can always copy into shared memory.
    if (std::byte* inbox = BackedSlot(kInbox, cell.bytes); !failed()) {
      fetch_ = {inbox};
      PostErrand(cell, 0, cell.bytes, kInMyInbox);
    }
    return false;
  }

  uint64_t errands_until_ = 0;  // The last message for which the peer may post one, or zero.
  Fetch fetch_;
  uint8_t next_slot_ = 0;
  uint8_t borrowed_slot_ = kNoSlot;  // The peer's slot that the latest reply belongs in.
  std::array<Slot, kInbox + 1> slots_;
  std::array<const std::byte*, kCells> lent_ = {};
  std::array<std::pair<uint64_t, std::span<std::byte>>, kCells>
      replies_;  // With their messages' numbers.
  KernelCopier kernel_;
  std::span<std::byte> peer_memory_;
  const size_t slot_bytes_;
  const size_t page_bytes_ = getpagesize();
  const uint64_t process_;
};

}  // namespace

std::unique_ptr<Link> DmaTransport::Connect(LinkConnector& connector, const LinkSpec& spec) const {
  if (spec.gpu != nullptr) return ConnectGpuDma(connector, spec);
  return std::make_unique<DmaLink>(connector, spec);
}

}  // namespace hcclx
