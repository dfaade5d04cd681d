// The slots in a link's shared memory through which it copies a payload that the peer cannot read
// in place. Each end fills its own. The peer may write its reply over a staged payload.
#pragma once

#include <array>

#include "device/memory/free_space.h"
#include "transport/dma/shm_link.h"

namespace hcclx::transport {

class StagingSlots {
 public:
  // Follows the others, and receives a zero-copy payload that turns out to be unreadable.
  static constexpr size_t kFallbackSlot = kSlotDepth;
  static size_t BytesFor(size_t slot_bytes) { return 2 * (kFallbackSlot + 1) * slot_bytes; }

  explicit StagingSlots(ShmLink& link) : link_(link) {}

  std::byte* Own(size_t slot) const { return At(link_.side_, slot); }
  std::byte* PeerSlot(size_t slot) const { return At(1 - link_.side_, slot); }
  // The one that the latest Reserve chose.
  uint8_t reserved() const { return next_; }

  // The first free one, so that few slots take up the cache. But learning whether a slot has just
  // been released is a cache miss, so short messages take the slots in turn.
  std::byte* Reserve(size_t bytes) {
    if (bytes >= ShmLink::kPage) next_ = 0;
    for (uint32_t tried = 1; !IsFree(next_); next_ = (next_ + 1) % kSlotDepth) {
      if (tried++ == kSlotDepth) return nullptr;
    }
    return Backed(next_, bytes);
  }

  // Null if there is no memory for it.
  std::byte* Backed(size_t index, size_t bytes) {
    if (bytes > slots_[index].populated) [[unlikely]] {
      if (!link_.Check(Populate(Own(index), bytes))) return nullptr;
      slots_[index].populated = device::RoundUp(bytes, ShmLink::kPage);
    }
    return Own(index);
  }

  // The message that has just been published lies in the reserved slot.
  void Commit(size_t bytes) {
    slots_[next_].message = link_.sent_;
    next_ = (next_ + 1) % kSlotDepth;
    // As with descriptors, for a next message that is like this one.
    if (bytes < ShmLink::kPage && link_.KnownReleased(slots_[next_].message)) {
      for (size_t at = 0; at < bytes; at += kCacheLine) PrefetchForWriting(Own(next_) + at);
    }
  }

  // A slot that may hold a reply stays taken until that has been read.
  void InviteReply() { slots_[next_].invited = true; }
  void CountReplyRead(size_t slot) { ++slots_[slot].replies_read; }
  void CountReplyWritten(size_t peers_slot) {
    std::atomic<uint32_t>& replies = link_.mine_->replies[peers_slot];
    replies.store(replies.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  }

 private:
  struct Slot {
    uint64_t message = 0;  // The number of the last one staged here.
    size_t populated = 0;
    bool invited = false;
    uint32_t replies_read = 0;
  };

  std::byte* At(size_t side, size_t slot) const {
    return link_.resources_.memory->data() + ShmLink::kControlBytes +
           (side * (kFallbackSlot + 1) + slot) * link_.spec_.slot_bytes;
  }

  bool IsFree(size_t index) {
    Slot& slot = slots_[index];
    if (!link_.Released(slot.message)) return false;
    slot.invited = slot.invited && link_.theirs_->replies[index].load(std::memory_order_relaxed) !=
                                       slot.replies_read;
    return !slot.invited;
  }

  ShmLink& link_;
  uint8_t next_ = 0;
  std::array<Slot, kFallbackSlot + 1> slots_;
};

}  // namespace hcclx::transport
