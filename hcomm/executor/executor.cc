#include "hcomm/executor/executor.h"

namespace hcclx {

void RecallLoans(Link& link, Deadline deadline) {
  for (Backoff backoff; !link.Abort(); backoff.Pause()) {
    if (Clock::now() >= deadline && link.DetachPeer()) return;
  }
}

bool Executor::MakeRoom() {
  const Plan& plan = *job_->plan;
  if (sources_.size() < plan.most_operands) {
    messages_.resize(plan.most_operands);
    sources_.resize(plan.most_operands);
    destinations_.resize(plan.most_operands);
    replied_.resize(plan.most_operands);
  }
  const size_t bytes = plan.scratch_slots * std::min(plan.tile_bytes, job_->longest_chunk);
  if (gpu_ != nullptr) return gpu_->Fit(gpu_scratch_, bytes);
  if (scratch_.size() < bytes) scratch_ = std::vector<std::byte>(bytes);
  return true;
}

// The smallest allreduces and barriers are one whole tile that lends nothing, so they can skip the
// arithmetic of tiles and the care of loans. If this cannot finish, RunTile goes on from `action_`.
[[gnu::flatten]] bool Executor::Exchange() {
  const Job& job = *job_;
  const size_t bytes = job.longest_chunk;
  for (; action_->kind == Plan::Kind::kSend; ++action_) {
    if (!action_->destinations[0].link->Send(signature_, {job.input.base, bytes}, {})) return false;
  }
  const std::byte** source = sources_.data();
  for (const Place& place : action_->sources) {
    if (place.link == nullptr) {
      *source++ = job.input.base;
      continue;
    }
    const Message* message = Await(place, bytes, nullptr);
    if (message == nullptr || message->on_loan) return false;
    *source++ = message->data;
  }
  if (bytes > 0) {
    job.kernel({sources_.data(), source}, {&job.output.base, 1}, bytes >> job.element_shift,
               Stores::kCached);
  }
  for (const Place& place : action_->sources) {
    if (place.link != nullptr) place.link->Release(/*replied=*/false);
  }
  return true;
}

[[gnu::flatten]] Progress Executor::RunTile() {
  Plan& plan = *job_->plan;
  if (obstacle_.final() || (!plan.open && !OpenLinks())) [[unlikely]]
    return Progress::kBlocked;
  const Action* const first = action_;
  const Action* const end = plan.actions.data() + plan.actions.size();
  while (action_ != end && Perform(*action_)) ++action_;
  if (action_ == end) {
    if (job_->longest_chunk - tile_offset_ > plan.tile_bytes) {
      tile_offset_ += plan.tile_bytes;
      action_ = plan.actions.data();
      return Progress::kAdvanced;
    }
    if (Settle()) return Progress::kDone;
  }
  if (job_->longest_chunk >= kSmallestSenderCopy) {
    for (const Place& peer : plan.peers) peer.link->Settle(0);
  } else {
    for (Link* link : plan.queueing) link->Settle(0);
  }
  return action_ == first ? Progress::kBlocked : Progress::kAdvanced;
}

// All links connect at once, so no rank's set-up waits for a third rank.
[[gnu::noinline]] bool Executor::OpenLinks() {
  Plan& plan = *job_->plan;
  const Place* late = nullptr;
  for (const Place& peer : plan.peers) {
    if (!peer.link->Open() && (late == nullptr || !peer.link->failure().ok())) late = &peer;
  }
  plan.open = late == nullptr;
  return plan.open || Stop(Obstacle::Kind::kConnecting, *late);
}

bool Executor::Settle() {
  for (const Place& peer : job_->plan->peers) {
    for (const uint64_t mark = peer.link->Mark(); !peer.link->Settle(mark); --spins_) {
      if (spins_ == 0) return Stop(Obstacle::Kind::kSending, peer);
      CpuRelax();
    }
  }
  return true;
}

void Executor::Abandon() {
  // No peer may start to borrow while another is being waited for.
  for (const Place& peer : job_->plan->peers) peer.link->Abort();
  const Deadline deadline = After(kDetachAfter);
  for (const Place& peer : job_->plan->peers) RecallLoans(*peer.link, deadline);
}

bool Executor::Stop(Obstacle::Kind kind, const Place& peer) {
  obstacle_.kind = kind;
  obstacle_.peer = peer.index;
  obstacle_.link = peer.link;
  return false;
}

std::byte* Executor::AddressOf(const Place& place) {
  if (place.space == Space::kScratch) {
    std::byte* scratch = gpu_ == nullptr ? scratch_.data() : gpu_scratch_.data();
    return scratch + place.index * std::min(job_->plan->tile_bytes, job_->longest_chunk);
  }
  const Layout& layout = place.space == Space::kInput ? job_->input : job_->output;
  return layout.base + layout.Of(place.index).offset + tile_offset_;
}

bool Executor::Perform(const Action& action) {
  const Job& job = *job_;
  const uint64_t length = (action.reads_input ? job.input : job.output).Of(action.chunk).bytes;
  // The first tile runs even the steps of empty chunks, whose signatures still need checking.
  if (length <= tile_offset_ && tile_offset_ > 0) return true;
  const size_t bytes = std::min(length - tile_offset_, job.plan->tile_bytes);
  if (job.count_per_pair) signature_.count = length >> job.element_shift;

  const Place& source = action.sources[0];
  const Place& destination = action.destinations[0];
  switch (action.kind) {
    case Plan::Kind::kSend: {
      const bool lends =
          WorthLending(bytes, action.invites_reply, job.plan->receives) || gpu_ != nullptr;
      const Loan loan = {.data = lends && source.space != Space::kScratch &&
                                 (job.plan->lends_in_place || !job.in_place),
                         .copier = job.kernel == nullptr ? CopierFor(bytes, job.plan->receives)
                                                         : Copier::kReceiver,
                         .stores = job.stores,
                         .reply = lends && action.invites_reply
                                      ? AddressOf({Space::kOutput, action.chunk})
                                      : nullptr,
                         .output = {job.output.base, job.output.total_bytes}};
      return destination.link->Send(signature_, {AddressOf(source), bytes}, loan) ||
             Stop(Obstacle::Kind::kSending, destination);
    }
    case Plan::Kind::kReceive:
      return Receive(action, bytes);
    case Plan::Kind::kCopy:
      return Copy(gpu_, AddressOf(destination), AddressOf(source), bytes, StoresOf(action));
    case Plan::Kind::kReduce:
      break;
  }
  return Reduce(action, bytes);
}

const Message* Executor::Await(const Place& peer, size_t bytes, std::byte* into) {
  const Message* message =
      PeekBriefly(*peer.link, signature_, {into, into == nullptr ? 0 : bytes}, spins_);
  if (message == nullptr) {
    Stop(Obstacle::Kind::kReceiving, peer);
  } else if (message->signature != signature_ || message->bytes != bytes) [[unlikely]] {
    obstacle_ = {Obstacle::Kind::kMismatch, peer.index, peer.link, signature_, message->signature};
    return nullptr;
  }
  return message;
}

bool Executor::Receive(const Action& action, size_t bytes) {
  const Place& peer = action.sources[0];
  std::byte* to = AddressOf(action.destinations[0]);
  const Message* message = Await(peer, bytes, to);
  if (message == nullptr) return false;
  if (message->on_loan && !peer.link->Borrow()) return Stop(Obstacle::Kind::kRevoked, peer);
  const bool copied = Copy(gpu_, to, message->data, bytes, StoresOf(action));
  if (message->on_loan && !peer.link->EndBorrowing()) return Stop(Obstacle::Kind::kRevoked, peer);
  if (copied) peer.link->Release(/*replied=*/false);
  return copied;
}

bool Executor::Reduce(const Action& action, size_t bytes) {
  const std::span<const Place> sources = action.sources;
  for (size_t index = sources_ready_; index < sources.size(); ++index) {
    if (sources[index].link == nullptr) {
      sources_[index] = AddressOf(sources[index]);
    } else if ((messages_[index] = Await(sources[index], bytes, nullptr))) {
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

  const auto on_loan = [&](size_t index) {
    return sources[index].link != nullptr && messages_[index]->on_loan;
  };
  bool done = true;
  for (size_t index = 0; index < sources.size(); ++index) {
    if (on_loan(index) && !sources[index].link->Borrow())
      done = Stop(Obstacle::Kind::kRevoked, sources[index]);
  }
  done = done && RunKernel(action, bytes);
  // Nothing computed from a revoked loan is ever passed on.
  for (size_t index = 0; index < sources.size(); ++index) {
    if (on_loan(index) && !sources[index].link->EndBorrowing())
      done = Stop(Obstacle::Kind::kRevoked, sources[index]);
  }
  if (!done) return false;
  for (size_t index = 0; index < sources.size(); ++index) {
    const Place& source = sources[index];
    if (source.link != nullptr)
      source.link->Release(source.answered && messages_[index]->reply != nullptr);
  }
  if (!action.sends) return true;
  for (size_t index = 0; index < action.destinations.size(); ++index) {
    if (Link* link = action.destinations[index].link)
      link->Commit(signature_, bytes, replied_[index] != 0);
  }
  return true;
}

bool Executor::RunKernel(const Action& action, size_t bytes) {
  const std::span sources(sources_.data(), action.sources.size());
  const std::span destinations(destinations_.data(), action.destinations.size());
  const size_t count = bytes >> job_->element_shift;
  if (gpu_ != nullptr) [[unlikely]] {
    return gpu_->Reduce(sources, destinations, count, signature_);
  }
  if (StoresOf(action) != Stores::kCached) {
    RunStreaming(action, bytes);
  } else if (bytes > 0) {
    job_->kernel(sources, destinations, count, Stores::kCached);
  }
  return true;
}

bool Executor::ReserveDestinations(const Action& action, size_t bytes) {
  for (size_t index = 0; index < action.destinations.size(); ++index) {
    const Place& destination = action.destinations[index];
    if (destination.link == nullptr) {
      destinations_[index] = AddressOf(destination);
      continue;
    }
    std::byte* reply =
        destination.asker == Plan::kNoAsker ? nullptr : messages_[destination.asker]->reply;
    std::byte* slot = destination.link->Reserve(reply == nullptr ? bytes : 0);
    if (slot == nullptr) return Stop(Obstacle::Kind::kSending, destination);
    replied_[index] = reply != nullptr;
    destinations_[index] = reply == nullptr ? slot : reply;
  }
  return true;
}

// A slot is about to be read, so it must stay in the cache. Streaming is for final results.
[[gnu::noinline]] void Executor::RunStreaming(const Action& action, size_t bytes) {
  if (bytes == 0) return;
  const std::span sources(sources_.data(), action.sources.size());
  const std::span destinations(destinations_.data(), action.destinations.size());
  const size_t count = bytes >> job_->element_shift;
  size_t slots = 0;
  for (size_t index = 0; index < destinations.size(); ++index) {
    const Place& destination = action.destinations[index];
    if (destination.link == nullptr) continue;
    // A reply that borrows nothing goes to the peer's slot.
    const Message* asked = replied_[index] == 0 ? nullptr : messages_[destination.asker];
    if (asked == nullptr || !asked->on_loan) {
      std::swap(destinations[slots++], destinations[index]);
    }
  }
  if (slots <= 1) {
    return job_->kernel(sources, destinations, count, slots == 0 ? job_->stores : Stores::kMixed);
  }
  job_->kernel(sources, destinations.first(slots), count, Stores::kCached);
  for (std::byte* result : destinations.subspan(slots)) {
    Copy(result, destinations[0], bytes, job_->stores);
  }
}

}  // namespace hcclx
