#include "hcomm/executor/executor.h"

namespace hcclx::executor {

bool Executor::AllocateScratch() {
  const Plan& plan = *bound_->plan;
  if (sources_.size() < plan.most_operands) {
    messages_.resize(plan.most_operands);
    sources_.resize(plan.most_operands);
    destinations_.resize(plan.most_operands);
    deliveries_.resize(plan.most_operands);
  }
  const size_t tiles = lag_bytes_ > 0 ? plan.lag + 1 : 1;
  const size_t bytes =
      tiles * plan.scratch_slots * std::min(plan.tile_bytes, bound_->longest_chunk);
  return io_.Check(scratch_.Fit(io_.device(), bytes, device::MemorySpace::kScratch)) == Kind::kNone;
}

[[gnu::flatten]] device::Progress Executor::Run() {
  Plan& plan = *bound_->plan;
  if (io_.reason().final() || (!plan.open && !OpenLinks())) [[unlikely]]
    return device::Progress::kBlocked;
  const Action* const first = action_;
  const Action* const end = plan.actions.data() + plan.actions.size();
  while (action_ != end && Perform(*action_)) ++action_;
  if (action_ == end) {
    if (bound_->longest_chunk + plan.lag * lag_bytes_ - pass_offset_ > plan.tile_bytes) {
      pass_offset_ += plan.tile_bytes;
      action_ = plan.actions.data();
      return device::Progress::kAdvanced;
    }
    if (FlushLinks()) return device::Progress::kDone;
  }
  if (bound_->longest_chunk >= kSmallestSenderCopy) {
    for (const BoundOperand& peer : plan.peers) peer.link->Progress();
  } else {
    for (Link* link : plan.polled_links) link->Progress();
  }
  return action_ == first ? device::Progress::kBlocked : device::Progress::kAdvanced;
}

// All links connect at once, so no rank's set-up waits for a third rank.
[[gnu::noinline]] bool Executor::OpenLinks() {
  Plan& plan = *bound_->plan;
  const BoundOperand* late = nullptr;
  for (const BoundOperand& peer : plan.peers) {
    if (!peer.link->Open() && (late == nullptr || !peer.link->failure().ok())) late = &peer;
  }
  plan.open = late == nullptr;
  return plan.open || BlockOn(Kind::kConnecting, *late);
}

bool Executor::FlushLinks() {
  for (const BoundOperand& peer : bound_->plan->peers) {
    for (const uint64_t position = peer.link->SendPosition(); !peer.link->Flush(position);) {
      if (!io_.Spin()) return BlockOn(Kind::kSending, peer);
    }
  }
  return true;
}

void Executor::Abandon() {
  // No peer may begin an access while another is being waited for.
  for (const BoundOperand& peer : bound_->plan->peers) peer.link->RevokePeerAccess();
  const Deadline deadline = After(kDetachAfter);
  for (const BoundOperand& peer : bound_->plan->peers) RevokeAndWait(*peer.link, deadline);
}

std::byte* Executor::AddressOf(const BoundOperand& operand) {
  if (operand.space == Space::kScratch) {
    const Plan& plan = *bound_->plan;
    const size_t copy = operand.per_tile ? tile_offset_ / plan.tile_bytes % (plan.lag + 1) : 0;
    return scratch_.data() + (copy * plan.scratch_slots + operand.index) *
                                 std::min(plan.tile_bytes, bound_->longest_chunk);
  }
  const Layout& layout = operand.space == Space::kInput ? bound_->input : bound_->output;
  return layout.base + layout.Of(operand.index).offset + tile_offset_;
}

bool Executor::Perform(const Action& action) {
  const BoundCall& bound = *bound_;
  if (pass_offset_ < action.lag * lag_bytes_) return true;
  tile_offset_ = pass_offset_ - action.lag * lag_bytes_;
  const uint64_t length = (action.reads_input ? bound.input : bound.output).Of(action.chunk).bytes;
  // The first tile runs even the steps of empty chunks, whose signatures still need checking.
  if (length <= tile_offset_ && tile_offset_ > 0) return true;
  const size_t bytes = std::min(length - tile_offset_, bound.plan->tile_bytes);
  if (bound.count_per_pair) signature_.count = length >> bound.element_shift;

  const BoundOperand& source = action.sources[0];
  const BoundOperand& destination = action.destinations[0];
  switch (action.kind) {
    case Plan::Kind::kSend: {
      // Of uneven blocks, the peer compares only a hash of the lengths.
      const bool all_final = source.space == Space::kInput && bound.input.extents == nullptr;
      const SendContext context = {
          .stable = source.space != Space::kScratch &&
                    (bound.plan->zero_copy_in_place || !bound.in_place),
          .receives = bound.plan->receives,
          .only_moves = bound.kernel == nullptr,
          .stores = bound.stores,
          .reply = action.invites_reply ? AddressOf({Space::kOutput, action.chunk}) : nullptr,
          .output = {bound.output.base, bound.output.total_bytes},
          .following = all_final ? length - tile_offset_ - bytes : 0};
      return io_.SendTile(*destination.link, destination.index, signature_,
                          {AddressOf(source), bytes}, context) == Kind::kNone;
    }
    case Plan::Kind::kReceive: {
      const std::span into(AddressOf(destination), bytes);
      const Message* message = io_.Peek(*source.link, source.index, signature_, into);
      return message != nullptr && io_.ReceiveTile(*source.link, source.index, *message, signature_,
                                                   into, StorePolicyOf(action)) == Kind::kNone;
    }
    case Plan::Kind::kCopy:
      return io_.Copy(AddressOf(destination), AddressOf(source), bytes, StorePolicyOf(action)) ==
             Kind::kNone;
    case Plan::Kind::kReduce:
      break;
  }
  return Reduce(action, bytes);
}

const Message* Executor::PeekMatching(const Action& action, const BoundOperand& peer,
                                      size_t bytes) {
  std::span<std::byte> into;
  if (peer.link->MovesDirectly(bytes) && peer.may_arrive_in_output && !bound_->in_place)
    into = {AddressOf(action.destinations[0]), bytes};
  const Message* message = io_.Peek(*peer.link, peer.index, signature_, into);
  const bool matches = message != nullptr && io_.Compare(*peer.link, peer.index, *message,
                                                         signature_, bytes) == Kind::kNone;
  return matches ? message : nullptr;
}

bool Executor::Reduce(const Action& action, size_t bytes) {
  const std::span<const BoundOperand> sources = action.sources;
  for (size_t index = sources_ready_; index < sources.size(); ++index) {
    if (sources[index].link == nullptr) {
      sources_[index] = AddressOf(sources[index]);
    } else if ((messages_[index] = PeekMatching(action, sources[index], bytes))) {
      sources_[index] = messages_[index]->data;
    } else {
      sources_ready_ = index;
      return false;
    }
  }
  if (!action.sends) {
    destinations_[0] = AddressOf(action.destinations[0]);
  } else if (!ReserveDestinations(action, bytes)) {
    sources_ready_ = sources.size();
    return false;
  }
  sources_ready_ = 0;

  const auto zero_copy = [&](size_t index) {
    return sources[index].link != nullptr && messages_[index]->zero_copy;
  };
  bool done = true;
  for (size_t index = 0; index < sources.size(); ++index) {
    if (zero_copy(index) && !sources[index].link->BeginPeerAccess())
      done = BlockOn(Kind::kRevoked, sources[index]);
  }
  done = done && RunKernel(action, bytes);
  // Nothing computed from revoked memory is ever passed on.
  for (size_t index = 0; index < sources.size(); ++index) {
    if (zero_copy(index) && !sources[index].link->EndPeerAccess())
      done = BlockOn(Kind::kRevoked, sources[index]);
  }
  if (!done) return false;
  for (size_t index = 0; index < sources.size(); ++index) {
    const BoundOperand& source = sources[index];
    if (source.link == nullptr) continue;
    source.link->Release(source.answered && messages_[index]->reply != nullptr &&
                         !SendsFromOutput(action, *source.link, bytes));
  }
  if (!action.sends) return true;
  for (size_t index = 0; index < action.destinations.size(); ++index) {
    Link* link = action.destinations[index].link;
    if (link == nullptr) continue;
    if (deliveries_[index] == Delivery::kFromOutput) {
      link->Send(signature_, {AddressOf(action.destinations[0]), bytes}, {.data = true});
    } else {
      link->Commit(signature_, bytes, deliveries_[index] == Delivery::kReply);
    }
  }
  return true;
}

bool Executor::ReserveDestinations(const Action& action, size_t bytes) {
  for (size_t index = 0; index < action.destinations.size(); ++index) {
    const BoundOperand& destination = action.destinations[index];
    if (destination.link == nullptr) {
      destinations_[index] = AddressOf(destination);
      continue;
    }
    if (SendsFromOutput(action, *destination.link, bytes)) {
      if (destination.link->Reserve(0) == nullptr) return BlockOn(Kind::kSending, destination);
      deliveries_[index] = Delivery::kFromOutput;
      destinations_[index] = nullptr;
      continue;
    }
    std::byte* reply = destination.reply_source == Plan::kNoReply
                           ? nullptr
                           : messages_[destination.reply_source]->reply;
    std::byte* slot = destination.link->Reserve(reply == nullptr ? bytes : 0);
    if (slot == nullptr) return BlockOn(Kind::kSending, destination);
    deliveries_[index] = reply == nullptr ? Delivery::kSlot : Delivery::kReply;
    destinations_[index] = reply == nullptr ? slot : reply;
  }
  return true;
}

bool Executor::RunKernel(const Action& action, size_t bytes) {
  if (bytes == 0) return true;
  std::span destinations(destinations_.data(), action.destinations.size());
  const size_t from_output = std::ranges::remove(destinations, nullptr).size();
  destinations = destinations.first(destinations.size() - from_output);
  // A peer is about to read the output.
  StorePolicy stores = from_output > 0 ? StorePolicy::kCached : StorePolicyOf(action);
  // A slot is about to be read, so it must stay in the cache. Streaming is for final results.
  size_t slots = 0;
  for (size_t index = 0; stores != StorePolicy::kCached && index < destinations.size(); ++index) {
    const BoundOperand& destination = action.destinations[index];
    if (destination.link != nullptr && (deliveries_[index] == Delivery::kSlot ||
                                        !messages_[destination.reply_source]->zero_copy)) {
      std::swap(destinations[slots++], destinations[index]);
    }
  }
  if (slots > 0) stores = slots == 1 ? StorePolicy::kMixed : StorePolicy::kCached;
  const size_t at_once = slots > 1 ? slots : destinations.size();
  const device::Reduction reduction = {{sources_.data(), action.sources.size()},
                                       destinations.first(at_once),
                                       bytes >> bound_->element_shift,
                                       size_t{1} << bound_->element_shift,
                                       static_cast<HcclDataType>(signature_.type),
                                       static_cast<HcclReduceOp>(signature_.reduction),
                                       bound_->kernel,
                                       stores};
  if (io_.Check(io_.device().Reduce(reduction)) != Kind::kNone) return false;
  for (std::byte* result : destinations.subspan(at_once))
    Copy(result, destinations[0], bytes, bound_->stores);
  return true;
}

}  // namespace hcclx::executor
