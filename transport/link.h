// A two-way, ordered channel of messages between two ranks. No call blocks, and one thread uses a
// link at a time. A call that returns false or null should be repeated later; `failure` tells
// whether that is hopeless.
//
// A reply is a sum that the receiver of a tile writes back, straight into its sender's output.
//
// Zero-copy access. A sender may offer its own memory instead of a copy (ZeroCopy). The receiver
// touches it only between BeginPeerAccess and EndPeerAccess, and then releases the message, which
// lets the sender's Flush succeed. An end whose call fails calls RevokePeerAccess. After that:
// - no access begins, and one that was under way is reported as worthless by EndPeerAccess;
// - the end may reuse its memory once that call returns true, or once DetachPeer does.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/copy.h"
#include "base/status.h"

namespace hcclx::transport {

// A link takes at least this many messages that its peer has not released.
inline constexpr uint32_t kSlotDepth = 4;

// What a rank believes that it is doing. Every message carries it, and every receiver compares it.
struct Signature {
  uint64_t sequence = 0;
  uint64_t count : 40 = 0;
  // Of this call and all earlier collectives, so that a mismatch that nobody saw fails the next.
  uint64_t digest : 24 = 0;
  uint32_t root = 0;  // Or a message's tag.
  uint8_t operation = 0;
  uint8_t type = 0;
  uint8_t reduction = 0;
  uint8_t algorithm = 0;

  bool operator==(const Signature& other) const {
    return std::memcmp(this, &other, sizeof(Signature)) == 0;
  }
};
static_assert(sizeof(Signature) == 24);
// The same bytes in a form that stays in registers. A wide load of fields that have just been
// stored one by one would stall.
using SignatureWords = std::array<uint64_t, 3>;

struct Message {
  Signature signature;
  size_t bytes = 0;
  // Null if the peer wrote the payload where our ZeroCopy::reply asked.
  const std::byte* data = nullptr;
  // If set, an answer of the same size may be written here. It may be `data`.
  std::byte* reply = nullptr;
  // `data` or `reply` is the peer's own memory.
  bool zero_copy = false;
};

// Who should move a zero-copy payload to its destination.
enum class Copier : uint8_t {
  kReceiver,  // It may also read the payload where it lies.
  kBoth,      // The sender has nothing else to do.
  kSender,    // It is receiving too, and its own cache holds the payload.
};

// Memory that the peer may use directly. A link is free to ignore any part.
struct ZeroCopy {
  bool data = false;  // The payload stays unchanged until it has been flushed.
  // For any but the receiver, the sender must call Progress whenever it waits, for whatever reason.
  Copier copier = Copier::kReceiver;
  StorePolicy stores = StorePolicy::kCached;  // For the call's size.
  std::byte* reply = nullptr;                 // Where the reply belongs.
  std::span<const std::byte> output;  // The call's, around `reply`. A failure leaves it undefined.
  // So many bytes after the payload are as final as it is. They will be sent in pieces of its size,
  // and belong right after it, so the peer may copy them now.
  uint64_t following = 0;
};

class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  virtual ~Link() = default;

  // Advances the connection, which needs no call by the peer. Nothing but RevokePeerAccess may be
  // called before it has returned true.
  virtual bool Open() = 0;

  // False if no slot is free.
  virtual bool Send(const Signature& signature, std::span<const std::byte> data,
                    const ZeroCopy& zero_copy) = 0;
  // Memory in which to build the next message; null if no slot is free. It is good until the next
  // Reserve, Send or Flush, and reserving commits to nothing.
  virtual std::byte* Reserve(size_t bytes) = 0;
  // Sends it. `replied` says that the payload went to a Message::reply instead.
  virtual void Commit(const Signature& signature, size_t bytes, bool replied) = 0;

  // The oldest message, or null. Repeatable until Release. If it has the expected signature and
  // fits `into` exactly, the link may deliver it there.
  virtual const Message* Peek(const Signature& expected, std::span<std::byte> into) = 0;
  // `replied` says that Message::reply holds an answer, which the next Commit announces.
  virtual void Release(bool replied) = 0;

  // What has been sent so far.
  virtual uint64_t SendPosition() const = 0;
  // Moves queued bytes. True once nothing up to `position` needs this rank or its memory any more.
  virtual bool Flush(uint64_t position) = 0;
  // Moves queued bytes, and does the copies that the peer has asked for.
  void Progress() { Flush(0); }
  // True if sent bytes can queue here or in a network, so that waits must call Progress.
  virtual bool needs_polling() const = 0;
  // True if a payload of this size is copied straight from the sender's memory to where Peek says,
  // so that a slot would only add a copy. Such a Send succeeds whenever Reserve has.
  bool MovesDirectly(size_t bytes) const { return bytes >= smallest_direct_; }

  // These two are false if the peer has revoked access.
  virtual bool BeginPeerAccess() { return true; }
  virtual bool EndPeerAccess() { return true; }
  // True once the peer is outside this rank's memory.
  virtual bool RevokePeerAccess() { return true; }
  // After that, makes it harmless for the peer to go on. False if only waiting will do.
  virtual bool DetachPeer() { return false; }

  // Set while a failed call waits for those two, so that nobody takes it for over.
  std::atomic<bool> revoking{false};

  // Why the link will never move again, if that is known. Any thread may ask.
  absl::Status failure() const { return failed() ? failure_ : absl::OkStatus(); }

  // Any thread may read these. A byte counts as sent once the peer needs nothing more from this
  // rank to get it.
  struct Traffic {
    std::atomic<uint64_t> payload_sent{0};
    std::atomic<uint64_t> wire_sent{0};
    std::atomic<uint64_t> wire_received{0};

    // Grows whenever data moves, even within a tile that is slow to drain.
    uint64_t moved() const { return wire_sent + wire_received; }
  };
  virtual const Traffic& traffic() const { return traffic_; }

 protected:
  static void Count(std::atomic<uint64_t>& counter, uint64_t bytes) {
    counter.store(counter.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
  }

  bool failed() const { return failed_.load(std::memory_order_acquire); }

  // Keeps the first error. True if there has been none.
  bool Check(const absl::Status& status) {
    if (!status.ok() && !failed()) {
      failure_ = status;
      failed_.store(true, std::memory_order_release);
    }
    return !failed();
  }

  Traffic traffic_;
  size_t smallest_direct_ = SIZE_MAX;

 private:
  absl::Status failure_;
  std::atomic<bool> failed_{false};
};

}  // namespace hcclx::transport
