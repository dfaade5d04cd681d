// What the dma links share: a ring of message cells each way, in memory that both ranks map, and
// the flags by which a loan is borrowed and taken back.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "transport/dma/errand.h"
#include "transport/dma/handshake.h"
#include "transport/dma/kernel_copier.h"
#include "transport/link.h"

namespace hcclx {

class RingLink : public Link {
 public:
  bool Open() override {
    if (mine_ != nullptr || failed()) return mine_ != nullptr;
    const absl::StatusOr<bool> met = handshake_.Poll();
    if (!Check(met.status()) || !*met) return false;
    if (!Check(Populate(handshake_.memory(), kControlBytes))) return false;
    auto* sides = reinterpret_cast<Side*>(handshake_.memory());
    mine_ = &sides[side_];
    theirs_ = &sides[1 - side_];
    return true;
  }

  // With Abort, a Dekker pair: either the borrower sees the abort, or the lender sees the borrower.
  bool Borrow() final {
    mine_->borrowing.store(true);
    if (!theirs_->aborted.load()) return true;
    mine_->borrowing.store(false);
    return false;
  }

  bool EndBorrowing() final {
    // The exchange keeps the reads of the loan ahead of the look at the flag.
    mine_->borrowing.exchange(false);
    return !theirs_->aborted.load();
  }

  uint64_t Mark() const final { return last_loan_; }
  bool Settle(uint64_t mark) override { return Released(mark); }
  bool queues() const final { return false; }

  bool Abort() override {
    if (mine_ == nullptr) return true;
    mine_->aborted.store(true);
    return !theirs_->borrowing.load() || detached_;
  }

 protected:
  static constexpr size_t kCells = 16;
  static constexpr size_t kInlineBytes = 96;
  static constexpr size_t kPage = 4096;

  enum class Payload : uint8_t { kInline, kStaged, kLent, kReplied, kInYourSlot };

  // One message. A payload of up to 32 bytes shares the cache line of the flag and the signature.
  struct alignas(128) Cell {
    std::atomic<uint8_t> number;  // The flag: this message's, counted from 1.
    uint8_t released;             // The sender's count for the other direction, to spare it a read.
    Payload payload;
    uint8_t slot;
    uint32_t bytes;
    Signature signature;
    union {
      std::array<std::byte, kInlineBytes> data;
      struct {
        uint64_t data;
        uint64_t reply;
        Copier copier;
        Stores stores;
      } places;
    };
  };
  static_assert(sizeof(Cell) == 128 && offsetof(Cell, data) == 32);

  // What one end writes. Each flag has cache lines of its own, because their readers differ.
  struct Side {
    std::array<Cell, kCells> cells;
    alignas(128) std::atomic<uint64_t> released;
    // How often this end has replied in each of the other's slots.
    std::array<std::atomic<uint32_t>, kSlotDepth> replies;
    // `released`, in steps of half the ring. A sender that waits for a cell polls this, and so does
    // not take a cache line from the receiver at every message.
    alignas(128) std::atomic<uint64_t> roughly_released;
    alignas(128) std::atomic<bool> aborted;
    alignas(128) std::atomic<bool> borrowing;
    alignas(128) mutable Errand errand;  // The other end claims and finishes it.
    Passport passport;
  };

  static constexpr size_t kControlBytes = (2 * sizeof(Side) + kPage - 1) / kPage * kPage;

  // The shared memory goes on for `extra_bytes` after kControlBytes.
  RingLink(LinkConnector& connector, const LinkSpec& spec, size_t extra_bytes)
      : side_(spec.dials() ? 0 : 1), handshake_(connector, spec, kControlBytes + extra_bytes) {}

  // Whether the peer has released the messages up to `number`, which may have wrapped below zero.
  bool Released(uint64_t number) {
    if (KnownReleased(number)) return true;
    known_released_ = theirs_->released.load(std::memory_order_acquire);
    return known_released_ >= number;
  }

  bool KnownReleased(uint64_t number) const {
    return static_cast<int64_t>(known_released_ - number) >= 0;
  }

  bool NextCellIsFree() {
    if (KnownReleased(sent_ + 1 - kCells)) return true;
    known_released_ =
        std::max(known_released_, theirs_->roughly_released.load(std::memory_order_acquire));
    return KnownReleased(sent_ + 1 - kCells);
  }
  Cell& next_cell() const { return mine_->cells[sent_ % kCells]; }
  const Cell& oldest_cell() const { return theirs_->cells[received_ % kCells]; }

  void PublishCell(Cell& cell, const Signature& signature, size_t bytes, Payload payload) {
    cell.released = static_cast<uint8_t>(received_);
    cell.payload = payload;
    cell.bytes = bytes;
    cell.signature = signature;
    cell.number.store(static_cast<uint8_t>(++sent_), std::memory_order_release);
    Count(traffic_.payload_sent, bytes);
    // The peer read the next cell a lap ago. Taking it back now spares the next message that wait.
    if (KnownReleased(sent_ + 1 - kCells)) PrefetchForWriting(&next_cell());
  }

  // The oldest cell, if the peer has published it.
  const Cell* PeekCell() {
    const Cell& cell = oldest_cell();
    if (cell.number.load(std::memory_order_acquire) != static_cast<uint8_t>(received_ + 1)) {
      ack_floor_ = known_released_;
      return nullptr;
    }
    // Eight bits name the count only if the message is not too old.
    if (sent_ - ack_floor_ <= UINT8_MAX) {
      ack_floor_ = sent_ - static_cast<uint8_t>(sent_ - cell.released);
      known_released_ = std::max(known_released_, ack_floor_);
    }
    return &cell;
  }

  void ReleaseCell() {
    Count(traffic_.wire_received, sizeof(Cell) + message_.bytes);
    mine_->released.store(++received_, std::memory_order_release);
    if (received_ % (kCells / 2) == 0)
      mine_->roughly_released.store(received_, std::memory_order_release);
  }

  Side* mine_ = nullptr;
  const Side* theirs_ = nullptr;
  uint64_t sent_ = 0;
  uint64_t last_loan_ = 0;
  bool detached_ = false;
  Message message_;
  const size_t side_;
  Handshake handshake_;

 private:
  uint64_t known_released_ = 0;
  uint64_t ack_floor_ = 0;  // The next message's `released` is at least this.
  uint64_t received_ = 0;
};

}  // namespace hcclx
