#include "hcomm/comm/mailbox.h"

#include <algorithm>

namespace hcclx {
namespace {

uint32_t TagOf(const Signature& signature) { return signature.root; }

}  // namespace

Mailbox::Queue* Mailbox::FindQueue(uint32_t tag, bool receives) {
  const auto found = std::ranges::find_if(
      queues_, [&](const Queue& queue) { return queue.tag == tag && queue.receives == receives; });
  return found == queues_.end() ? nullptr : &*found;
}

Mailbox::Queue& Mailbox::QueueOf(Transit& transfer) {
  const uint32_t tag = TagOf(transfer.call.signature);
  Queue* queue = FindQueue(tag, transfer.call.receives);
  if (queue == nullptr) queue = &queues_.emplace_back(Queue{tag, transfer.call.receives});
  if (!transfer.ticket) transfer.ticket = queue->tickets++;
  return *queue;
}

void Mailbox::Admit(Transit& transfer) {
  const std::lock_guard lock(lock_);
  QueueOf(transfer);
}

[[gnu::flatten]] Progress Mailbox::Advance(Transit& transfer) {
  const std::lock_guard lock(lock_);
  if (transfer.obstacle.final()) return Progress::kBlocked;
  if (broken_) return Stop(transfer, Obstacle::Kind::kRevoked);
  // With no other transfer about, a small one usually ends before it needs a place.
  Queue* queue = queues_.empty() ? nullptr : &QueueOf(transfer);
  if (queue != nullptr) {
    if (queue->turn != transfer.ticket) return Progress::kBlocked;
    queue->running = true;
  }
  if (!link_.Open()) return Stop(transfer, Obstacle::Kind::kConnecting);
  const Progress progress = transfer.call.receives ? Receive(transfer) : Send(transfer);
  if (progress == Progress::kDone && queue != nullptr) {
    queue->running = false;
    if (++queue->turn == queue->tickets) {
      *queue = queues_.back();
      queues_.pop_back();
    }
  }
  return progress;
}

Progress Mailbox::Send(Transit& transfer) {
  const size_t bytes = std::min(transfer.bytes - transfer.moved, slot_bytes_);
  if (bytes > 0) {
    // Sending into a full socket would only copy the tile into the link's queue.
    const bool full = networked_ && !link_.Settle(link_.Mark());
    const bool lends = WorthLending(bytes, /*awaits_reply=*/false, /*sender_receives=*/false);
    const Loan loan = {.data = lends || gpu_ != nullptr,
                       .copier = CopierFor(bytes, /*sender_receives=*/false),
                       .stores = StoresFor(transfer.bytes)};
    if (full ||
        !link_.Send(transfer.call.signature, {transfer.data + transfer.moved, bytes}, loan)) {
      if (!networked_) link_.Settle(0);
      return Stop(transfer, Obstacle::Kind::kSending);
    }
    transfer.moved += bytes;
    transfer.mark = link_.Mark();
  }
  if (transfer.moved == transfer.bytes && link_.Settle(transfer.mark)) return Progress::kDone;
  return bytes > 0 ? Progress::kAdvanced : Stop(transfer, Obstacle::Kind::kSending);
}

Progress Mailbox::Receive(Transit& transfer) {
  const Signature& signature = transfer.call.signature;
  const size_t bytes = std::min(transfer.bytes - transfer.moved, slot_bytes_);
  if (const auto waiting = parcels_.find(TagOf(signature)); waiting != parcels_.end()) {
    const Parcel& parcel = waiting->second.front();
    const Progress progress =
        Unpack(transfer, {parcel.signature, parcel.data.size(), parcel.data.data()}, bytes);
    waiting->second.pop_front();
    if (waiting->second.empty()) parcels_.erase(waiting);
    return progress;
  }

  const Message* message =
      PeekBriefly(link_, signature, {transfer.data + transfer.moved, bytes}, transfer.spins);
  if (message == nullptr) return Stop(transfer, Obstacle::Kind::kReceiving);
  if (TagOf(message->signature) != TagOf(signature)) {
    return SetAside(*message) ? Progress::kAdvanced : Stop(transfer, Obstacle::Kind::kReceiving);
  }
  if (message->on_loan && !link_.Borrow()) return Stop(transfer, Obstacle::Kind::kRevoked);
  const Progress progress = Unpack(transfer, *message, bytes);
  // A sender whose loan comes back takes its message for delivered.
  if (progress == Progress::kBlocked) return progress;
  return link_.Release(/*replied=*/false) ? progress : Stop(transfer, Obstacle::Kind::kRevoked);
}

Progress Mailbox::Unpack(Transit& transfer, const Message& message, size_t bytes) {
  if (message.signature != transfer.call.signature || message.bytes != bytes) {
    transfer.obstacle.ours = transfer.call.signature;
    transfer.obstacle.theirs = message.signature;
    return Stop(transfer, Obstacle::Kind::kMismatch);
  }
  if (!Copy(gpu_, transfer.data + transfer.moved, message.data, bytes, StoresFor(transfer.bytes))) {
    return Progress::kBlocked;
  }
  transfer.moved += bytes;
  return transfer.moved == transfer.bytes ? Progress::kDone : Progress::kAdvanced;
}

// A tile that a running receive is about to take stays where it is, which saves a copy.
[[gnu::noinline]] bool Mailbox::SetAside(const Message& message) {
  const Queue* queue = FindQueue(TagOf(message.signature), /*receives=*/true);
  if (queue != nullptr && queue->running) return false;
  Parcel parcel = {message.signature, std::vector<std::byte>(message.bytes)};
  broken_ = (message.on_loan && !link_.Borrow()) ||
            !Copy(gpu_, parcel.data.data(), message.data, message.bytes, Stores::kCached);
  if (broken_) return false;
  broken_ = !link_.Release(/*replied=*/false);
  parcels_[TagOf(parcel.signature)].push_back(std::move(parcel));
  return true;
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
  RecallLoans(link_, RecallDeadline(gpu_));
}

bool Mailbox::Probe(uint32_t tag) {
  const std::lock_guard lock(lock_);
  if (broken_ || !link_.Open() || FindQueue(tag, /*receives=*/true) != nullptr) return false;
  if (parcels_.contains(tag)) return true;
  for (uint32_t looked = 0; looked < kSlotDepth && !broken_; ++looked) {
    const Message* message = link_.Peek({}, {});
    if (message != nullptr && TagOf(message->signature) == tag) return true;
    if (message == nullptr || !SetAside(*message)) break;
  }
  return false;
}

}  // namespace hcclx
