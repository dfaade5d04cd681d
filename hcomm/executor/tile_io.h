// Sending and receiving one tile on a link, for collectives and messages alike.
#pragma once

#include <span>

#include "base/backoff.h"
#include "device/device.h"
#include "hcomm/types/wait_reason.h"

namespace hcclx::executor {

using transport::Link;
using transport::Message;
using transport::Signature;

// A sender copies for its receiver only from this size: less takes no longer than arranging it.
inline constexpr size_t kSmallestSenderCopy = 64 << 10;

// What else the sender of a tile does, which decides how the tile travels best.
struct SendContext {
  bool stable;      // The tile stays unchanged until the call ends.
  bool receives;    // The call receives something.
  bool only_moves;  // The receiver will copy the tile, and not reduce it.
  StorePolicy stores;
  std::byte* reply = nullptr;  // If set, a reply is due here, within `output`.
  std::span<const std::byte> output;
  uint64_t following = 0;  // As in ZeroCopy.
};

// One running call's use of links. Each method that can fail returns kNone or why it stopped, and
// leaves that in `reason`.
class TileIo {
 public:
  using Kind = WaitReason::Kind;

  explicit TileIo(device::Device& device) : device_(device) {}

  device::Device& device() const { return device_; }
  const WaitReason& reason() const { return reason_; }

  // A call may look again a few times, in all, for a message that is probably in flight. Catching
  // it is far cheaper than stopping and resuming, and missing it costs about a microsecond.
  void StartCall(bool networked) { spins_ = networked || Backoff::oversubscribed() ? 0 : 32; }
  bool Spin() {
    if (spins_ == 0) return false;
    --spins_;
    CpuRelax();
    return true;
  }

  Kind BlockOn(Kind kind, const Link* link, uint32_t peer) {
    reason_.link = link;
    reason_.peer = peer;
    return reason_.kind = kind;
  }

  Kind Check(absl::Status status) {
    if (status.ok()) [[likely]]
      return Kind::kNone;
    reason_.device_error = std::move(status);
    return reason_.kind = Kind::kDeviceFailed;
  }

  // Does nothing if `from` is null or is `to`.
  Kind Copy(std::byte* to, const std::byte* from, size_t bytes, StorePolicy stores) {
    if (!device_.traits.is_host && from != nullptr && bytes > 0) [[unlikely]]
      return Check(device_.Copy(to, from, bytes));
    hcclx::Copy(to, from, bytes, stores);
    return Kind::kNone;
  }

  Kind SendTile(Link& link, uint32_t peer, const Signature& signature,
                std::span<const std::byte> tile, const SendContext& context) {
    const bool direct = ZeroCopyPays(tile.size(), context);
    // A sender that may lack a core does not copy.
    const bool copies =
        context.only_moves && tile.size() >= kSmallestSenderCopy && !Backoff::oversubscribed();
    const transport::Copier helper =
        context.receives ? transport::Copier::kSender : transport::Copier::kBoth;
    const transport::ZeroCopy zero_copy = {
        direct && context.stable, copies ? helper : transport::Copier::kReceiver,
        context.stores,           direct ? context.reply : nullptr,
        context.output,           context.following};
    return link.Send(signature, tile, zero_copy) ? Kind::kNone
                                                 : BlockOn(Kind::kSending, &link, peer);
  }

  // The link's oldest message, or null.
  const Message* Peek(Link& link, uint32_t peer, const Signature& expected,
                      std::span<std::byte> into) {
    const Message* message = nullptr;
    while ((message = link.Peek(expected, into)) == nullptr && Spin()) {
    }
    if (message == nullptr) BlockOn(Kind::kReceiving, &link, peer);
    return message;
  }

  Kind Compare(const Link& link, uint32_t peer, const Message& message, const Signature& expected,
               size_t bytes) {
    if (message.signature == expected && message.bytes == bytes) [[likely]]
      return Kind::kNone;
    reason_.ours = expected;
    reason_.theirs = message.signature;
    return BlockOn(Kind::kMismatch, &link, peer);
  }

  // Compares the message that Peek gave, copies it to `into`, and releases it.
  Kind ReceiveTile(Link& link, uint32_t peer, const Message& message, const Signature& expected,
                   std::span<std::byte> into, StorePolicy stores) {
    if (Compare(link, peer, message, expected, into.size()) != Kind::kNone) return Kind::kMismatch;
    if (message.zero_copy && !link.BeginPeerAccess()) return BlockOn(Kind::kRevoked, &link, peer);
    const Kind copied = Copy(into.data(), message.data, into.size(), stores);
    if (message.zero_copy && !link.EndPeerAccess()) return BlockOn(Kind::kRevoked, &link, peer);
    // A sender whose message is released takes it for delivered.
    if (copied == Kind::kNone) link.Release(/*replied=*/false);
    return copied;
  }

 private:
  // Zero-copy ends in a wait for the peer. On an oversubscribed host that lasts until the peer has
  // had a core, which is free for a sender that awaits a reply anyway, and dearest for one that
  // receives nothing and so could run ahead.
  bool ZeroCopyPays(size_t bytes, const SendContext& context) const {
    if (!Backoff::oversubscribed() || !device_.traits.is_host)
      return bytes >= device_.traits.zero_copy_bytes;
    return context.reply != nullptr || bytes >= (context.receives ? 8 << 10 : 64 << 10);
  }

  device::Device& device_;
  uint32_t spins_ = 0;
  WaitReason reason_;
};

// Returns once the peer can no longer write to this rank's memory. An access lasts for one tile, so
// a peer that is still in one at `detach_at` is probably stopped.
inline constexpr Duration kDetachAfter = std::chrono::milliseconds(100);
inline void RevokeAndWait(Link& link, Deadline detach_at) {
  link.revoking = true;
  for (Backoff backoff; !link.RevokePeerAccess(); backoff.Pause()) {
    if (Clock::now() >= detach_at && link.DetachPeer()) break;
  }
  link.revoking = false;
}

}  // namespace hcclx::executor
