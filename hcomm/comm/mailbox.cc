#include "hcomm/comm/mailbox.h"

#include <algorithm>

#include "base/data_type.h"
#include "base/log.h"

namespace hcclx {
namespace {

using Stage = Transit::Stage;

constexpr uint8_t kClearToSend = 1;  // In Signature::algorithm, which messages do not use.
// What keeping a parcel costs beyond its bytes.
constexpr int64_t kParcelOverhead = 1 << 10;

uint64_t KeyOf(uint32_t tag, bool receives) { return uint64_t{tag} << 1 | (receives ? 1 : 0); }
uint64_t KeyOf(const Call& call) { return KeyOf(call.signature.root, call.receives); }
// Of the transfer that will take the message.
uint64_t KeyOf(const Signature& message) {
  return KeyOf(message.root, message.algorithm != kClearToSend);
}

Signature SentBy(bool receiver, Signature signature) {
  signature.algorithm = receiver ? kClearToSend : 0;
  return signature;
}

bool IsLargeTile(const Message& message) {
  const Signature& signature = message.signature;
  return message.bytes > 0 &&
         signature.count * SizeOf(static_cast<HcclDataType>(signature.type)) > kEagerBytes;
}

[[gnu::cold, gnu::noinline]] absl::Status DropUnmatched(const Call& call) {
  const std::string text = absl::StrCat(
      Describe(call),
      " was dropped, because no send had matched it when its communicator was destroyed");
  Log(LogLevel::kAlways, "warning: ", text);
  return Error(HCCL_E_RUNTIME, text);
}

}  // namespace

Mailbox::Queue& Mailbox::QueueOf(Transit& transfer) {
  Queue& queue = queues_[KeyOf(transfer.call)];
  if (!transfer.ticket) transfer.ticket = queue.tickets++;
  return queue;
}

void Mailbox::Admit(Transit& transfer) {
  const std::lock_guard lock(lock_);
  QueueOf(transfer);
}

bool Mailbox::IsNext(const Transit& transfer) {
  const std::lock_guard lock(lock_);
  const auto queue = queues_.find(KeyOf(transfer.call));
  return queue != queues_.end() && queue->second.turn == transfer.ticket;
}

Progress Mailbox::Advance(Transit& transfer, absl::Status& error) {
  const std::lock_guard lock(lock_);
  if (transfer.obstacle.final()) return Progress::kBlocked;
  if (broken_) return Stop(transfer, Obstacle::Kind::kRevoked);
  // With no other transfer about, a small one usually ends before it needs a place.
  Queue* queue = queues_.empty() ? nullptr : &QueueOf(transfer);
  if (queue != nullptr && queue->turn != transfer.ticket) return Progress::kBlocked;
  Progress progress = link_.Open() ? Step(transfer) : Stop(transfer, Obstacle::Kind::kConnecting);
  if (progress == Progress::kBlocked && limits_.drop_unmatched.load(std::memory_order_relaxed))
      [[unlikely]] {
    const bool matched = transfer.eager() ? transfer.moved > 0 : transfer.stage == Stage::kMoving;
    if (transfer.call.receives && !matched &&
        transfer.obstacle.kind < Obstacle::Kind::kBufferFull) {
      error = DropUnmatched(transfer.call);
      progress = Progress::kDone;
    }
  }
  if (progress == Progress::kDone && queue != nullptr && ++queue->turn == queue->tickets) {
    queues_.erase(KeyOf(transfer.call));
  }
  return progress;
}

Progress Mailbox::Step(Transit& transfer) {
  const Call& call = transfer.call;
  if (transfer.stage == Stage::kAnnouncing) {
    if (!link_.Send(SentBy(call.receives, call.signature), {}, {})) return StopSending(transfer);
    transfer.stage = Stage::kAwaitingPeer;
  }
  if (transfer.stage == Stage::kAwaitingPeer) {
    link_.Settle(0);
    const Progress progress = Take(transfer, SentBy(!call.receives, call.signature), 0);
    if (progress != Progress::kDone) return progress;
    transfer.stage = Stage::kMoving;
    return Progress::kAdvanced;
  }
  if (!call.receives) return Send(transfer);
  // The clear to send may still be queued.
  if (!transfer.eager() && transfer.moved == 0) link_.Settle(0);
  const Progress progress =
      Take(transfer, call.signature, std::min(transfer.bytes - transfer.moved, slot_bytes_));
  return progress == Progress::kDone && transfer.moved < transfer.bytes ? Progress::kAdvanced
                                                                        : progress;
}

Progress Mailbox::Send(Transit& transfer) {
  const size_t bytes = std::min(transfer.bytes - transfer.moved, slot_bytes_);
  if (bytes > 0) {
    // Sending into a full socket would only copy the tile into the link's queue.
    const bool full = networked_ && !link_.Settle(link_.Mark());
    const Loan loan = {.data = !transfer.eager() || gpu_ != nullptr,
                       .copier = CopierFor(bytes, /*sender_receives=*/false),
                       .stores = StoresFor(transfer.bytes)};
    if (full ||
        !link_.Send(transfer.call.signature, {transfer.data + transfer.moved, bytes}, loan)) {
      if (!networked_) link_.Settle(0);
      return StopSending(transfer);
    }
    transfer.moved += bytes;
    // Staged bytes need not wait for the loans of other transfers.
    transfer.mark = loan.data || networked_ ? link_.Mark() : 0;
  }
  if (transfer.moved == transfer.bytes && link_.Settle(transfer.mark)) return Progress::kDone;
  return bytes > 0 ? Progress::kAdvanced : StopSending(transfer);
}

// Takes the transfer's next message, which is kDone. Setting another aside is kAdvanced.
Progress Mailbox::Take(Transit& transfer, const Signature& expected, size_t bytes) {
  const Key key = KeyOf(transfer.call);
  if (const auto waiting = parcels_.find(key); waiting != parcels_.end()) {
    const Parcel& parcel = waiting->second.front();
    const Progress progress = Unpack(
        transfer, expected, {parcel.signature, parcel.data.size(), parcel.data.data()}, bytes);
    limits_.room += kParcelOverhead + std::ssize(parcel.data);
    waiting->second.pop_front();
    if (waiting->second.empty()) parcels_.erase(waiting);
    return progress;
  }

  // An eager receive can be dropped, so the link must not keep its address.
  const std::span into(transfer.data + transfer.moved, transfer.eager() ? 0 : bytes);
  const Message* message = PeekBriefly(link_, expected, into, transfer.spins);
  if (message == nullptr) return Stop(transfer, Obstacle::Kind::kReceiving);
  if (KeyOf(message->signature) != key) {
    if (SetAside(*message)) return Progress::kAdvanced;
    return Stop(transfer, IsLargeTile(*message) || broken_ ? Obstacle::Kind::kReceiving
                                                           : Obstacle::Kind::kBufferFull);
  }
  if (message->on_loan && !link_.Borrow()) return Stop(transfer, Obstacle::Kind::kRevoked);
  const Progress progress = Unpack(transfer, expected, *message, bytes);
  if (message->on_loan && !link_.EndBorrowing()) return Stop(transfer, Obstacle::Kind::kRevoked);
  // A sender whose loan comes back takes its message for delivered.
  if (progress == Progress::kDone) link_.Release(/*replied=*/false);
  return progress;
}

Progress Mailbox::Unpack(Transit& transfer, const Signature& expected, const Message& message,
                         size_t bytes) {
  if (message.signature != expected || message.bytes != bytes) {
    transfer.obstacle.ours = transfer.call.signature;
    transfer.obstacle.theirs = SentBy(/*receiver=*/false, message.signature);
    return Stop(transfer, Obstacle::Kind::kMismatch);
  }
  if (bytes > 0 &&
      !Copy(gpu_, transfer.data + transfer.moved, message.data, bytes, StoresFor(transfer.bytes))) {
    return Progress::kBlocked;
  }
  transfer.moved += bytes;
  return Progress::kDone;
}

[[gnu::noinline]] bool Mailbox::SetAside(const Message& message) {
  if (IsLargeTile(message) || limits_.room.load() <= 0) return false;
  Parcel parcel = {message.signature, std::vector<std::byte>(message.bytes)};
  broken_ = (message.on_loan && !link_.Borrow()) ||
            (message.bytes > 0 &&
             !Copy(gpu_, parcel.data.data(), message.data, message.bytes, Stores::kCached));
  if (message.on_loan && !link_.EndBorrowing()) broken_ = true;
  if (broken_) return false;
  link_.Release(/*replied=*/false);
  limits_.room -= kParcelOverhead + std::ssize(parcel.data);
  parcels_[KeyOf(parcel.signature)].push_back(std::move(parcel));
  return true;
}

bool Mailbox::SetAsideSome() {
  constexpr int kMostAtOnce = 16;
  int count = 0;
  for (; count < kMostAtOnce && !broken_; ++count) {
    const Message* message = link_.Peek({}, {});
    if (message == nullptr || !SetAside(*message)) break;
  }
  return count > 0;
}

// The peer may be sending too, and as short of room.
Progress Mailbox::StopSending(Transit& transfer) {
  if (transfer.eager() || transfer.stage == Stage::kAnnouncing) SetAsideSome();
  return Stop(transfer, Obstacle::Kind::kSending);
}

Progress Mailbox::Stop(Transit& transfer, Obstacle::Kind kind) {
  transfer.obstacle.kind = kind;
  transfer.obstacle.peer = transfer.call.peer;
  transfer.obstacle.link = &link_;
  return Progress::kBlocked;
}

void Mailbox::Abandon() {
  const std::lock_guard lock(lock_);
  broken_ = true;
  RecallLoans(link_, After(kDetachAfter));
}

bool Mailbox::Probe(uint32_t tag) {
  const std::lock_guard lock(lock_);
  const Key key = KeyOf(tag, /*receives=*/true);
  if (broken_ || !link_.Open() || queues_.contains(key)) return false;
  if (!parcels_.contains(key)) SetAsideSome();
  if (parcels_.contains(key)) return true;
  const Message* message = limits_.room.load() <= 0 && !broken_ ? link_.Peek({}, {}) : nullptr;
  return message != nullptr && KeyOf(message->signature) == key;
}

bool Mailbox::Drain() {
  const std::unique_lock lock(lock_, std::try_to_lock);
  return lock && !broken_ && link_.Open() && SetAsideSome();
}

}  // namespace hcclx
