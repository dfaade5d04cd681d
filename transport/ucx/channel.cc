#include "transport/ucx/channel.h"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace hcclx::transport::ucx {
namespace {

// A send of up to this size that is not zero-copy waits for no answer.
constexpr size_t kLargestBufferedSend = 64 << 10;
constexpr size_t kSmallestSlot = 256;
constexpr size_t kSlotAlignment = 64;

// Counts wrap, and a queued header may be older than one that has arrived.
void Advance(uint32_t& count, uint32_t news) {
  if (static_cast<int32_t>(news - count) > 0) count = news;
}

void Add(std::atomic<uint64_t>& counter, uint64_t bytes) {
  counter.store(counter.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
}

ucp_request_param_t RequestParam(void* owner, const Registration& registration = nullptr) {
  ucp_request_param_t param{};
  param.op_attr_mask =
      UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  if (registration) param.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  param.user_data = owner;
  param.memory_type = UCS_MEMORY_TYPE_HOST;
  param.memh = registration.get();
  return param;
}

absl::Status Malformed() {
  return Error(HCCL_E_NETWORK, "UCX delivered a message that is malformed or out of order");
}

}  // namespace

bool Channel::Check(const absl::Status& status) {
  error_.Update(status);
  return error_.ok();
}

void Channel::Fail(ucs_status_t status, const char* action) {
  const bool by_kernel = route_.reads && !route_.needs_registration;
  Check(ToStatus(status, action,
                 by_kernel ? "if the system forbids process_vm_readv, set UCX_TLS=^cma" : ""));
}

bool Channel::Track(ucs_status_ptr_t request, const char* action) {
  if (request == nullptr) return false;
  if (UCS_PTR_IS_ERR(request)) {
    Fail(UCS_PTR_STATUS(request), action);
    return false;
  }
  ++requests_;
  return true;
}

void Channel::Untrack(void* request, ucs_status_t status, const char* action) {
  api.ucp_request_free(request);
  --requests_;
  if (status != UCS_OK) Fail(status, action);
}

void Channel::Connect(ucp_ep_h endpoint, uint32_t peer_channel, bool may_read) {
  endpoint_ = endpoint;
  status_.channel = peer_channel;
  status_.may_read = may_read;
  SendStatus(Packet::kHello);
}

bool Channel::IsOpen() {
  if (open_ || endpoint_ == nullptr || greeted_on_ == nullptr || !idle()) return open_;
  // Closing this endpoint would not end the reads on another.
  if (greeted_on_ != endpoint_)
    Check(Error(HCCL_E_NETWORK, "UCX has paired the endpoints of two different links"));
  return open_ = greeted_on_ == endpoint_;
}

bool Channel::Configure(bool same_host, size_t slot_bytes) {
  route_ = context_.RouteTo(same_host, peer_may_read_);
  slot_bytes_ = slot_bytes;
  return route_.reads;
}

// A slot keeps its size. If they grew, each that a small message has held would in time be large.
Channel::Slot* Channel::TakeSlot(size_t bytes) {
  // Before Linux 5.12 a forked child lacks registered pages, so they must hold nothing else.
  const size_t alignment = bytes > kSmallFragment ? getpagesize() : kSlotAlignment;
  const size_t size = std::bit_ceil(std::max({bytes, kSmallestSlot, alignment}));
  const auto free = std::find_if(free_slots_.rbegin(), free_slots_.rend(),
                                 [&](const Slot* slot) { return slot->bytes == size; });
  if (free != free_slots_.rend()) [[likely]] {
    Slot* const slot = *free;
    free_slots_.erase(std::next(free).base());
    return slot;
  }
  auto slot = std::make_unique<Slot>();
  slot->memory.reset(static_cast<std::byte*>(std::aligned_alloc(alignment, size)));
  slot->bytes = size;
  absl::Status status = slot->memory ? absl::OkStatus() : SystemError("cannot allocate a slot");
  if (status.ok() && size > kSmallFragment)
    status = Assign(slot->registration, context_.Register({slot->memory.get(), size}));
  if (!status.ok()) {
    Check(status);
    return nullptr;
  }
  free_slots_.reserve(slots_.size() + 1);
  return slots_.emplace_back(std::move(slot)).get();
}

void Channel::GiveBack(Slot*& slot) {
  if (slot != nullptr) free_slots_.push_back(std::exchange(slot, nullptr));
}

uint32_t Channel::CreditsFor(size_t bytes) const {
  return bytes * kSlotCredits <= slot_bytes_ ? 1 : 1 + (bytes * kSlotCredits - 1) / slot_bytes_;
}

// Registering the program's own memory for each message would cost more than a copy.
bool Channel::MayUseDirectly(std::span<const std::byte> memory, Registration& registration) {
  if (memory.size() < kSmallestRendezvous) return true;
  registration = context_.RegistrationOf(memory);
  return registration || !route_.needs_registration;
}

void Channel::Send(const Signature& signature, std::span<const std::byte> data, bool stable) {
  Outgoing& message = outgoing_[committed_ % kSlotDepth];
  if (stable && MayUseDirectly(data, message.registration)) {
    GiveBack(message.slot);
    message.data = data.data();
  } else if (std::byte* slot = Reserve(data.size())) {
    std::ranges::copy(data, slot);
  }
  // With no slot the channel has failed. It then posts nothing, so the message is never flushed.
  Enqueue(signature, data.size(), stable || data.size() > kLargestBufferedSend);
}

std::byte* Channel::Reserve(size_t bytes) {
  Slot*& slot = outgoing_[committed_ % kSlotDepth].slot;
  GiveBack(slot);
  slot = TakeSlot(bytes);
  return slot == nullptr ? nullptr : slot->memory.get();
}

void Channel::Commit(const Signature& signature, size_t bytes, bool replied) {
  if (replied) {
    Slot*& slot = outgoing_[committed_ % kSlotDepth].slot;
    GiveBack(slot);
    slot = std::exchange(reply_, nullptr);
  }
  Enqueue(signature, bytes, /*may_wait_for_peer=*/true);
}

void Channel::Enqueue(const Signature& signature, size_t bytes, bool may_wait_for_peer) {
  Outgoing& message = outgoing_[committed_ % kSlotDepth];
  message.rendezvous = route_.reads && may_wait_for_peer && bytes >= kSmallestRendezvous;
  const bool whole = message.rendezvous || bytes <= route_.fragment_bytes;
  message.fragments.resize(whole ? 1 : (bytes - 1) / route_.fragment_bytes + 1);
  if (message.slot != nullptr) {
    message.data = message.slot->memory.get();
    message.registration = message.slot->registration;
  }
  message.channel = this;
  message.header = {signature, status_.channel, static_cast<uint32_t>(bytes)};
  ++committed_;
  Add(traffic_.payload_sent, bytes);
  PostQueued();
}

void Channel::PostQueued() {
  while (posted_ < committed_ && error_.ok()) {
    Outgoing& message = outgoing_[posted_ % kSlotDepth];
    const uint32_t spent = credits_spent_ + CreditsFor(message.header.bytes);
    if (spent - credits_returned_ > kCredits) {
      ReturnCredits();  // The peer may be waiting likewise.
      break;
    }
    credits_spent_ = spent;
    Post(message);
    ++posted_;
  }
  RetireSent();
}

void Channel::Post(Outgoing& message) {
  message.header.credits = status_.credits = credits_released_;
  message.header.flushed = status_.flushed;
  ucp_request_param_t param = RequestParam(&message, message.registration);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = message.rendezvous ? UCP_AM_SEND_FLAG_RNDV : UCP_AM_SEND_FLAG_EAGER;
  param.cb.send = [](void* request, ucs_status_t status, void* owner) {
    Outgoing& sent = *static_cast<Outgoing*>(owner);
    sent.channel->Untrack(request, status, "send");
    if (status == UCS_OK) --sent.unfinished;
    sent.channel->RetireSent();
  };
  const size_t bytes = message.header.bytes;
  const size_t most = message.rendezvous ? bytes : route_.fragment_bytes;
  size_t offset = 0;
  for (Header& header : message.fragments) {
    if (!error_.ok()) {
      ++message.unfinished;
      return;
    }
    header = message.header;
    header.fragment = fragments_sent_++;
    const size_t length = std::min(bytes - offset, most);
    ucs_status_ptr_t request =
        api.ucp_am_send_nbx(endpoint_, static_cast<unsigned>(Packet::kData), &header,
                            sizeof(header), message.data + offset, length, &param);
    Track(request, "send");
    if (request != nullptr) ++message.unfinished;
    offset += length;
  }
}

void Channel::RetireSent() {
  bool confirm = false;
  for (; flushed_ < posted_ && !closed_; ++flushed_) {
    Outgoing& message = outgoing_[flushed_ % kSlotDepth];
    if (message.unfinished > 0) break;
    confirm = confirm || message.rendezvous;
    GiveBack(message.slot);
    message.registration = nullptr;
    Add(traffic_.wire_sent, sizeof(Header) + message.header.bytes);
  }
  status_.flushed = flushed_;
  if (confirm) SendStatus();
}

void Channel::SendStatus(Packet packet) {
  if (!error_.ok()) return;
  status_.credits = credits_released_;
  ucp_request_param_t param = RequestParam(this);
  param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
  param.flags = packet == Packet::kHello ? UCP_AM_SEND_FLAG_REPLY : UCP_AM_SEND_FLAG_EAGER;
  param.cb.send = [](void* request, ucs_status_t status, void* owner) {
    static_cast<Channel*>(owner)->Untrack(request, status, "send");
  };
  Track(api.ucp_am_send_nbx(endpoint_, static_cast<unsigned>(packet), &status_, sizeof(status_),
                            nullptr, 0, &param),
        "send");
}

ucs_status_t Channel::OnPacket(Packet packet, const Header& header, void* data, size_t bytes,
                               const ucp_am_recv_param_t& param) {
  if (closed_) return UCS_OK;
  if (packet == Packet::kHello) {
    greeted_on_ = param.reply_ep;
    peer_may_read_ = header.may_read != 0;
  }
  Advance(credits_returned_, header.credits);
  Advance(peer_flushed_, header.flushed);
  if (posted_ < committed_) PostQueued();
  if (packet != Packet::kData) return UCS_OK;
  return OnData(header, data, bytes, (param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0);
}

bool Channel::IsExpected(const Incoming& incoming) const {
  return !into_.empty() && incoming.message.bytes == into_.size() &&
         incoming.message.signature == *expected_ &&
         &incoming == &incoming_[released_ % incoming_.size()];
}

ucs_status_t Channel::OnData(const Header& header, void* data, size_t bytes, bool rendezvous) {
  malformed_ = malformed_ || header.fragment != fragments_received_++;
  if (!malformed_ && partial_ == nullptr && announced_ - released_ < incoming_.size()) {
    Incoming& incoming = IncomingAt(announced_++);
    incoming = {.channel = this, .message = {header.signature, header.bytes}};
    if (rendezvous && bytes == header.bytes) {
      incoming.state = Incoming::State::kWaiting;
      incoming.descriptor = data;
      return UCS_INPROGRESS;
    }
    partial_ = &incoming;
    if (IsExpected(incoming)) {
      incoming.data = into_.data();
    } else if ((incoming.slot = TakeSlot(header.bytes))) {
      incoming.data = incoming.slot->memory.get();
    }
    Add(traffic_.wire_received, sizeof(Header));
  }
  if (malformed_ || partial_ == nullptr || partial_->data == nullptr || rendezvous ||
      bytes > partial_->message.bytes - partial_->arrived) {
    malformed_ = true;
    Check(Malformed());
    return UCS_OK;
  }
  std::copy_n(static_cast<const std::byte*>(data), bytes, partial_->data + partial_->arrived);
  Add(traffic_.wire_received, bytes);
  if ((partial_->arrived += bytes) == partial_->message.bytes) partial_ = nullptr;
  return UCS_OK;
}

void Channel::Fetch(Incoming& incoming) {
  if (!error_.ok()) return;
  if (IsExpected(incoming) && MayUseDirectly(into_, incoming.registration)) {
    incoming.data = into_.data();
  } else {
    if ((incoming.slot = TakeSlot(incoming.message.bytes)) == nullptr) return;
    incoming.data = incoming.slot->memory.get();
    incoming.registration = incoming.slot->registration;
  }
  ucp_request_param_t param = RequestParam(&incoming, incoming.registration);
  // So the callback comes in any case, though perhaps before the call returns.
  param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
  param.cb.recv_am = [](void* request, ucs_status_t status, size_t /*bytes*/, void* owner) {
    Incoming& read = *static_cast<Incoming*>(owner);
    read.channel->Untrack(request, status, "receive");
    if (status != UCS_OK) return;
    read.state = Incoming::State::kRead;
    Add(read.channel->traffic_.wire_received, sizeof(Header) + read.message.bytes);
  };
  incoming.state = Incoming::State::kReading;
  Track(api.ucp_am_recv_data_nbx(worker_, std::exchange(incoming.descriptor, nullptr),
                                 incoming.data, incoming.message.bytes, &param),
        "receive");
}

void Channel::FetchWaiting(bool all) {
  for (uint64_t number = released_; number < announced_; ++number) {
    Incoming& incoming = IncomingAt(number);
    if (incoming.descriptor == nullptr) continue;
    if (all || incoming.state == Incoming::State::kWaitingLong) {
      Fetch(incoming);
    } else {
      incoming.state = Incoming::State::kWaitingLong;
    }
  }
}

const Message* Channel::Peek() {
  if (empty()) return nullptr;
  Incoming& incoming = IncomingAt(released_);
  if (incoming.message.bytes > slot_bytes_) {
    Check(Malformed());
    return nullptr;
  }
  if (incoming.descriptor != nullptr) Fetch(incoming);
  if (&incoming == partial_) {
    // The rest of it can go straight to its place.
    if (incoming.slot != nullptr && incoming.data != nullptr && IsExpected(incoming)) {
      std::copy_n(incoming.data, incoming.arrived, into_.data());
      incoming.data = into_.data();
      GiveBack(incoming.slot);
    }
    return nullptr;
  }
  const bool confirmed = static_cast<int32_t>(peer_flushed_ - released_) > 0;
  if (incoming.state != Incoming::State::kEager &&
      (incoming.state != Incoming::State::kRead || !confirmed)) {
    return nullptr;
  }
  incoming.message.data = incoming.data;
  // A sum written over its term halves what a tile keeps in the cache.
  if (incoming.slot != nullptr && incoming.message.bytes > kSmallFragment)
    incoming.message.reply = incoming.data;
  return &incoming.message;
}

void Channel::Release(bool replied) {
  Incoming& incoming = IncomingAt(released_++);
  if (replied) std::swap(reply_, incoming.slot);
  GiveBack(incoming.slot);
  incoming.registration = nullptr;
  credits_released_ += CreditsFor(incoming.message.bytes);
  if (!replied) ReturnCredits();  // Otherwise the reply carries them.
}

void Channel::ReturnCredits() {
  if (credits_released_ - status_.credits >= kCreditBatch) SendStatus();
}

bool Channel::UsesCallersMemory() const {
  for (uint64_t number = flushed_; number < committed_; ++number) {
    if (outgoing_[number % kSlotDepth].slot == nullptr) return true;
  }
  const Incoming& oldest = incoming_[released_ % incoming_.size()];
  return !empty() && oldest.slot == nullptr &&
         (&oldest == partial_ || oldest.state == Incoming::State::kReading);
}

void Channel::FlushToPeer() {
  if (!error_.ok() || credits_returned_ == credits_spent_) return;
  ucp_request_param_t param = RequestParam(this);
  param.cb.send = [](void* request, ucs_status_t status, void* owner) {
    static_cast<Channel*>(owner)->Untrack(request, status, "flush");
  };
  Track(api.ucp_ep_flush_nbx(endpoint_, &param), "flush");
}

void Channel::Close() {
  if (std::exchange(closed_, true)) return;
  Check(Error(HCCL_E_NETWORK, "this rank has closed the link"));
  if (endpoint_ != nullptr) {
    const ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = api.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &force);
    if (UCS_PTR_IS_PTR(request)) api.ucp_request_free(request);
  }
  for (uint64_t number = released_; number < announced_; ++number) {
    if (void* descriptor = std::exchange(IncomingAt(number).descriptor, nullptr))
      api.ucp_am_data_release(worker_, descriptor);
  }
}

void Channel::DropRegistrations() {
  for (Outgoing& message : outgoing_) message.registration = nullptr;
  for (Incoming& message : incoming_) message.registration = nullptr;
}

}  // namespace hcclx::transport::ucx
