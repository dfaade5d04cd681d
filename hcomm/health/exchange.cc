#include "hcomm/health/exchange.h"

#include <algorithm>
#include <utility>

namespace hcclx {

void Exchange::Adopt(uint32_t rank, Fd socket) {
  connections_.emplace(
      rank,
      Connection{FramedConnection::Adopt(reactor_, std::move(socket), HandlersFor(rank)), true});
}

FramedConnection::Handlers Exchange::HandlersFor(uint32_t rank) {
  return {.on_frame =
              [this, rank](FramedConnection& framed, const std::string& frame) {
                wire::Note note;
                if (muted_ || frame.empty() || !note.ParseFromString(frame)) return;
                Find(rank, framed)->second.heard = true;
                Deliver(rank, note);
              },
          .on_close = [this, rank](FramedConnection& framed,
                                   const absl::Status& why) { Closed(rank, framed, why); }};
}

Exchange::Connections::iterator Exchange::Find(uint32_t rank, const FramedConnection& framed) {
  const auto [first, last] = connections_.equal_range(rank);
  return std::find_if(first, last,
                      [&](const auto& entry) { return entry.second.framed.get() == &framed; });
}

FramedConnection& Exchange::Connect(uint32_t rank) {
  const auto known = connections_.lower_bound(rank);
  if (known != connections_.end() && known->first == rank) return *known->second.framed;
  const Endpoint& peer = roster_.members[rank].endpoint;
  Connector connector{peer.host_id == roster_.self().endpoint.host_id ? peer.local : peer.network,
                      {.purpose = Hello::kControl, .from = roster_.rank},
                      roster_.secret};
  const auto framed = FramedConnection::Dial(reactor_, std::move(connector), HandlersFor(rank));
  connections_.emplace(rank, Connection{framed, false});
  return *framed;
}

void Exchange::Send(uint32_t rank, const wire::Note& note) {
  if (rank == roster_.rank) return reactor_.Post([this, rank, note] { Deliver(rank, note); });
  if (muted_ || lost(rank)) return;
  FramedConnection& framed = Connect(rank);
  Find(rank, framed)->second.needed |= !note.question().everything();
  framed.Send(note.SerializeAsString());
}

void Exchange::Ping(uint32_t rank) {
  wire::Note note;
  note.set_ping(true);
  Send(rank, note);
  if (!lost(rank)) overdue_.try_emplace(rank);
}

void Exchange::Ask(std::span<const uint32_t> ranks, wire::Question question, Duration timeout,
                   std::function<void(const Answers&)> done) {
  const uint64_t id = ++last_survey_;
  Survey& survey = surveys_[id];
  survey.done = std::move(done);
  question.set_id(id);
  wire::Note note;
  *note.mutable_question() = std::move(question);
  for (const uint32_t rank : ranks) {
    if (rank != roster_.rank && lost(rank)) continue;
    survey.pending.insert(rank);
    overdue_.try_emplace(rank);
    Send(rank, note);
  }
  reactor_.After(survey.pending.empty() ? Duration() : timeout, [this, id] { Finish(id); });
}

void Exchange::Finish(uint64_t survey) {
  if (const auto over = surveys_.extract(survey)) over.mapped().done(over.mapped().answers);
}

void Exchange::Deliver(uint32_t from, const wire::Note& note) {
  // A rank that was given up stays out, whatever it says when it comes back.
  const wire::Loss* loss = LossOf(from);
  if (from != roster_.rank && loss != nullptr && loss->kind() == wire::Loss::SILENT) return;
  overdue_.erase(from);
  if (note.has_ping()) {
    wire::Note reply;
    reply.set_pong(true);
    Send(from, reply);
  } else if (note.has_answer()) {
    const auto survey = surveys_.find(note.answer().id());
    if (survey == surveys_.end() || survey->second.pending.erase(from) == 0) return;
    survey->second.answers[from] = note.answer();
    if (survey->second.pending.empty()) Finish(note.answer().id());
  } else {
    handlers_.on_note(from, note);
  }
}

void Exchange::Closed(uint32_t rank, const FramedConnection& framed, const absl::Status& why) {
  const auto connection = Find(rank, framed);
  const bool heard = connection->second.heard;
  const bool needed = connection->second.needed;
  connections_.erase(connection);
  if (muted_) return;
  if (IsLocalFault(why)) {
    overdue_.erase(rank);  // It was never asked.
    if (needed) handlers_.on_exhausted(why);
  }
  // Any other error may be the network's. The next note dials again, and heartbeats decide.
  if (why.ok() || HcclCodeOf(why) == HCCL_E_NOT_FOUND) {
    wire::Loss loss;
    loss.set_job_rank(rank);
    loss.set_kind(heard ? wire::Loss::DIED : wire::Loss::ENDED);
    handlers_.on_loss(loss);
  }
  StopAwaiting(rank);
}

void Exchange::StopAwaiting(uint32_t rank) {
  for (auto& [id, survey] : surveys_) {
    if (survey.pending.erase(rank) > 0 && survey.pending.empty()) {
      reactor_.Post([this, id = id] { Finish(id); });
    }
  }
}

std::map<uint32_t, Duration> Exchange::CountSilence(Duration most) {
  const Clock::time_point now = Clock::now();
  std::map<uint32_t, Duration> totals;
  for (auto& [rank, silence] : overdue_) {
    silence.total += std::min<Duration>(now - std::exchange(silence.counted_to, now), most);
    totals[rank] = silence.total;
  }
  return totals;
}

bool Exchange::WriteOff(const wire::Loss& loss) {
  const wire::Loss* known = LossOf(loss.job_rank());
  if (known != nullptr && known->kind() >= loss.kind()) return false;
  losses_[loss.job_rank()] = loss;
  overdue_.erase(loss.job_rank());
  StopAwaiting(loss.job_rank());
  return true;
}

const wire::Loss* Exchange::LossOf(uint32_t rank) const {
  const auto loss = losses_.find(rank);
  return loss == losses_.end() ? nullptr : &loss->second;
}

void Exchange::SendEverywhere(const wire::Note& note) {
  if (muted_) return;
  const std::string frame = note.SerializeAsString();
  for (const auto& [rank, connection] : connections_) connection.framed->Send(frame);
}

bool Exchange::flushed() const {
  return std::ranges::all_of(connections_, [&](const auto& entry) {
    return lost(entry.first) || entry.second.framed->flushed();
  });
}

}  // namespace hcclx
