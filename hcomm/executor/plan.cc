#include "hcomm/executor/plan.h"

#include <algorithm>
#include <map>

namespace hcclx {
namespace {

Plan::Kind KindOf(const Step& step) {
  if (step.sources.size() > 1) return Plan::Kind::kReduce;
  if (step.destinations[0].space == Space::kPeer) return Plan::Kind::kSend;
  return step.sources[0].space == Space::kPeer ? Plan::Kind::kReceive : Plan::Kind::kCopy;
}

bool IsExchange(const Schedule& schedule) {
  if (schedule.chunks != 1 || schedule.steps.empty()) return false;
  const Step& last = schedule.steps.back();
  const auto sends_input = [](const Step& step) {
    return KindOf(step) == Plan::Kind::kSend && step.sources[0] == Input(0);
  };
  const auto input_or_peer = [](Operand from) {
    return from == Input(0) || from.space == Space::kPeer;
  };
  return std::all_of(schedule.steps.begin(), schedule.steps.end() - 1, sends_input) &&
         KindOf(last) == Plan::Kind::kReduce && std::ranges::all_of(last.sources, input_or_peer) &&
         last.destinations == std::vector{Output(0)};
}

}  // namespace

Plan::Plan(const Schedule& schedule, const std::function<Link*(uint32_t peer)>& link_to,
           size_t slot_bytes)
    : actions(schedule.steps.size()),
      chunks(schedule.chunks),
      scratch_slots(schedule.scratch_slots),
      tile_bytes(slot_bytes),
      lends_in_place(schedule.lends_in_place) {
  std::map<uint32_t, Link*> links;
  const auto bind = [&](const std::vector<Operand>& operands) {
    std::vector<Place> places;
    for (const auto [space, index] : operands) {
      places.push_back({space, index, nullptr});
      if (space == Space::kPeer) places.back().link = links[index] = link_to(index);
    }
    most_operands = std::max(most_operands, places.size());
    return places;
  };

  std::vector<bool> output_read_later(chunks);
  for (size_t index = actions.size(); index-- > 0;) {
    const Step& step = schedule.steps[index];
    const Operand first = step.destinations[0];
    actions[index] = {
        .kind = KindOf(step),
        .invites_reply = step.invites_reply,
        .reads_input = std::ranges::count(step.sources, Space::kInput, &Operand::space) > 0,
        .last_use = first.space == Space::kPeer ||
                    (first.space == Space::kOutput && !output_read_later[first.index]),
        .sends = std::ranges::count(step.destinations, Space::kPeer, &Operand::space) > 0,
        .chunk = step.chunk,
        .sources = bind(step.sources),
        .destinations = bind(step.destinations)};
    for (Place& destination : actions[index].destinations) {
      const auto asker = std::ranges::find(step.sources, Peer(destination.index));
      if (destination.link != nullptr && asker != step.sources.end()) {
        destination.asker = asker - step.sources.begin();
        actions[index].sources[destination.asker].answered = true;
      }
    }
    for (const Operand source : step.sources) {
      receives = receives || source.space == Space::kPeer;
      if (source.space == Space::kOutput) output_read_later[source.index] = true;
    }
  }
  for (const auto& [peer, link] : links) {
    peers.push_back({Space::kPeer, peer, link});
    if (link->queues()) queueing.push_back(link);
  }
  is_exchange = queueing.empty() && IsExchange(schedule);
}

}  // namespace hcclx
