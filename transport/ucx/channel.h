// One end of a link's messages, on a UCP endpoint of its own. Its worker's lock guards it.
//
// A message travels in one of two ways, and either keeps its place in the order:
// - Eager: as active messages of one fragment each, which the receiver copies to their place.
// - Rendezvous: the receiver reads the sender's memory. A sender whose call has failed may have
//   reused that memory, so the receiver trusts what it read only when the sender has confirmed that
//   it saw the read complete.
//
// UCX promises no order among active messages. It keeps one on a single lane, and the receiver
// checks that by numbering them.
//
// Either way, only this rank's own progress or its own reads write to its memory. Closing the
// endpoint by force ends both, with no help from the peer.
//
// Credits bound what a receiver must hold. Every header returns them, and carries the
// confirmations.
#pragma once

#include <array>
#include <cstdlib>
#include <vector>

#include "transport/link.h"
#include "transport/ucx/context.h"

namespace hcclx::transport::ucx {

// The ids of the active messages.
enum class Packet : uint8_t { kHello, kData, kStatus };

// From here one read by the receiver beats two copies.
inline constexpr size_t kSmallestRendezvous = 16 << 10;

struct Header {
  Signature signature;
  uint32_t channel = 0;   // The receiver's.
  uint32_t bytes = 0;     // Of the whole message.
  uint32_t fragment = 0;  // Counts those of all messages.
  uint32_t may_read = 0;  // Whether the kernel lets the sender read the receiver's memory.
  uint32_t credits = 0;   // Of all the messages that the sender has released.
  uint32_t flushed = 0;   // How many of its own it has seen complete.
};

class Channel {
 public:
  Channel(Context& context, ucp_worker_h worker) : context_(context), worker_(worker) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;

  // Takes the endpoint, and greets the peer's channel.
  void Connect(ucp_ep_h endpoint, uint32_t peer_channel, bool may_read);
  // Whether the greetings have passed both ways.
  bool IsOpen();
  // Needed once it is open, before the calls of a Link. True if large messages are read.
  bool Configure(bool same_host, size_t slot_bytes);

  // As those of Link, but none makes the worker progress.
  bool full() const { return committed_ - flushed_ == kSlotDepth; }
  void Send(const Signature& signature, std::span<const std::byte> data, bool stable);
  std::byte* Reserve(size_t bytes);
  void Commit(const Signature& signature, size_t bytes, bool replied);
  const Message* Peek();
  void Release(bool replied);
  uint64_t committed() const { return committed_; }
  uint64_t flushed() const { return flushed_; }
  // Until the next call, Peek and arriving data may deliver such a message there.
  void Expect(const Signature& signature, std::span<std::byte> into) {
    expected_ = &signature;
    into_ = into;
  }

  // Reads, into slots, the messages that no Peek has asked for: all, or those that were waiting at
  // the last call too. So a sender never needs a call by its peer.
  void FetchWaiting(bool all);
  ucs_status_t OnPacket(Packet packet, const Header& header, void* data, size_t bytes,
                        const ucp_am_recv_param_t& param);

  bool UsesCallersMemory() const;
  // Starts to wait until the peer has what was sent. That is over once the channel is `idle`.
  void FlushToPeer();
  // UCX's requests then end as the worker progresses.
  void Close();
  // Of the caller's memory, even while requests use it.
  void DropRegistrations();
  // UCX has no request that refers to this channel or to any memory of it.
  bool idle() const { return requests_ == 0; }
  // Whether a message is leaving or arriving.
  bool active() const { return flushed_ < committed_ || !idle(); }
  bool empty() const { return released_ == announced_; }

  // Keeps the first error. True if there has been none. What has arrived can still be received.
  bool Check(const absl::Status& status);
  void Fail(ucs_status_t status, const char* action);
  const absl::Status& error() const { return error_; }
  ucp_ep_h endpoint() const { return endpoint_; }
  const Link::Traffic& traffic() const { return traffic_; }

 private:
  // A message costs one credit, and a full slot this many.
  static constexpr uint32_t kSlotCredits = 16;
  // A receiver with nothing to send returns credits once it has this many.
  static constexpr uint32_t kCreditBatch = 32;
  static constexpr uint32_t kCredits = kSlotDepth * kSlotCredits + kCreditBatch;

  struct Slot {
    struct Free {
      void operator()(std::byte* memory) const { std::free(memory); }
    };
    std::unique_ptr<std::byte, Free> memory;
    size_t bytes = 0;
    Registration registration;
  };
  struct Outgoing {
    Channel* channel = nullptr;
    Header header;
    std::vector<Header> fragments;  // UCX may read a header until its request completes.
    const std::byte* data = nullptr;
    Slot* slot = nullptr;  // Null if `data` is the caller's.
    Registration registration;
    bool rendezvous = false;
    uint32_t unfinished = 0;  // A request that fails stays so.
  };
  struct Incoming {
    enum class State : uint8_t { kEager, kWaiting, kWaitingLong, kReading, kRead };

    Channel* channel = nullptr;
    State state = State::kEager;
    Message message;
    std::byte* data = nullptr;
    Slot* slot = nullptr;  // Null if `data` is the caller's.
    size_t arrived = 0;
    void* descriptor = nullptr;  // UCX's, of a rendezvous that is waiting.
    Registration registration;
  };

  Slot* TakeSlot(size_t bytes);
  void GiveBack(Slot*& slot);
  uint32_t CreditsFor(size_t bytes) const;
  bool MayUseDirectly(std::span<const std::byte> memory, Registration& registration);

  void Enqueue(const Signature& signature, size_t bytes, bool may_wait_for_peer);
  void PostQueued();
  void Post(Outgoing& message);
  void RetireSent();
  void ReturnCredits();
  void SendStatus(Packet packet = Packet::kStatus);
  // Counts a request that UCX has yet to complete. False if there is none.
  bool Track(ucs_status_ptr_t request, const char* action);
  void Untrack(void* request, ucs_status_t status, const char* action);

  ucs_status_t OnData(const Header& header, void* data, size_t bytes, bool rendezvous);
  bool IsExpected(const Incoming& incoming) const;
  void Fetch(Incoming& incoming);
  Incoming& IncomingAt(uint64_t number) { return incoming_[number % incoming_.size()]; }

  Context& context_;
  const ucp_worker_h worker_;
  ucp_ep_h endpoint_ = nullptr;
  ucp_ep_h greeted_on_ = nullptr;
  bool peer_may_read_ = false;
  bool open_ = false;
  bool closed_ = false;
  absl::Status error_;
  Route route_;
  size_t slot_bytes_ = 0;
  uint32_t requests_ = 0;
  Link::Traffic traffic_;
  std::vector<std::unique_ptr<Slot>> slots_;
  std::vector<Slot*> free_slots_;  // The last is the likeliest to be in the cache.

  // What the peer was last told. A send that UCX has queued may carry later counts, which is
  // harmless.
  Header status_;
  uint64_t committed_ = 0;
  uint64_t posted_ = 0;
  uint64_t flushed_ = 0;
  uint32_t fragments_sent_ = 0;
  uint32_t credits_spent_ = 0;
  uint32_t credits_returned_ = 0;
  std::array<Outgoing, kSlotDepth> outgoing_;

  const Signature* expected_ = nullptr;
  std::span<std::byte> into_;
  uint64_t announced_ = 0;
  uint64_t released_ = 0;
  uint32_t fragments_received_ = 0;
  uint32_t credits_released_ = 0;
  uint32_t peer_flushed_ = 0;
  bool malformed_ = false;       // Nothing after such a packet is trusted.
  Incoming* partial_ = nullptr;  // An eager message that lacks fragments.
  Slot* reply_ = nullptr;
  std::array<Incoming, kCredits> incoming_;
};

}  // namespace hcclx::transport::ucx
