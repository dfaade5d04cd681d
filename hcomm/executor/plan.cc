#include "hcomm/executor/plan.h"

#include <algorithm>
#include <map>

namespace hcclx::executor {
namespace {

Plan::Kind KindOf(const schedule::Step& step) {
  if (step.sources.size() > 1) return Plan::Kind::kReduce;
  if (step.destinations[0].space == Space::kPeer) return Plan::Kind::kSend;
  return step.sources[0].space == Space::kPeer ? Plan::Kind::kReceive : Plan::Kind::kCopy;
}

// Which scratch slots are used at more than one lag.
std::vector<bool> OutlastingScratch(const schedule::Schedule& schedule) {
  std::vector<int> first_lag(schedule.scratch_slots, -1);
  std::vector<bool> outlasts(schedule.scratch_slots);
  for (const schedule::Step& step : schedule.steps) {
    for (const auto* operands : {&step.sources, &step.destinations}) {
      for (const auto [space, index] : *operands) {
        if (space != Space::kScratch) continue;
        if (first_lag[index] < 0) first_lag[index] = step.lag;
        outlasts[index] = first_lag[index] != step.lag;
      }
    }
  }
  return outlasts;
}

}  // namespace

Plan::Plan(const schedule::Schedule& schedule,
           const std::function<transport::Link*(uint32_t peer)>& link_to, size_t slot_bytes)
    : actions(schedule.steps.size()),
      chunks(schedule.chunks),
      scratch_slots(schedule.scratch_slots),
      lag(schedule.lag),
      tile_bytes(slot_bytes),
      zero_copy_in_place(schedule.zero_copy_in_place) {
  std::map<uint32_t, transport::Link*> links;
  const std::vector<bool> outlasts = OutlastingScratch(schedule);
  const auto bind = [&](const std::vector<schedule::Operand>& operands) {
    std::vector<BoundOperand> bound;
    for (const auto [space, index] : operands) {
      bound.push_back({space, index, nullptr});
      if (space == Space::kPeer) bound.back().link = links[index] = link_to(index);
      if (space == Space::kScratch) bound.back().per_tile = outlasts[index];
    }
    most_operands = std::max(most_operands, bound.size());
    return bound;
  };

  std::vector<uint32_t> output_writes(chunks);
  for (const schedule::Step& step : schedule.steps) {
    if (step.destinations[0].space == Space::kOutput) ++output_writes[step.destinations[0].index];
  }
  std::vector<bool> output_read_later(chunks);
  for (size_t index = actions.size(); index-- > 0;) {
    const schedule::Step& step = schedule.steps[index];
    const schedule::Operand first = step.destinations[0];
    actions[index] = {
        .kind = KindOf(step),
        .invites_reply = step.invites_reply,
        .reads_input =
            std::ranges::count(step.sources, Space::kInput, &schedule::Operand::space) > 0,
        .last_use = first.space == Space::kPeer ||
                    (first.space == Space::kOutput && !output_read_later[first.index]),
        .sends = std::ranges::count(step.destinations, Space::kPeer, &schedule::Operand::space) > 0,
        .only_writer = first.space == Space::kOutput && output_writes[first.index] == 1,
        .lag = step.lag,
        .chunk = step.chunk,
        .sources = bind(step.sources),
        .destinations = bind(step.destinations)};
    for (BoundOperand& destination : actions[index].destinations) {
      const auto reply_source = std::ranges::find(step.sources, schedule::Peer(destination.index));
      if (destination.link != nullptr && reply_source != step.sources.end()) {
        destination.reply_source = reply_source - step.sources.begin();
        actions[index].sources[destination.reply_source].answered = true;
      }
    }
    std::vector<BoundOperand>& sources = actions[index].sources;
    if (const auto term = std::ranges::find(sources, Space::kPeer, &BoundOperand::space);
        term != sources.end() && actions[index].only_writer) {
      term->may_arrive_in_output =
          std::ranges::count(sources, Space::kOutput, &BoundOperand::space) == 0;
    }
    for (const schedule::Operand source : step.sources) {
      receives = receives || source.space == Space::kPeer;
      if (source.space == Space::kOutput) output_read_later[source.index] = true;
    }
  }
  for (const auto& [peer, link] : links) {
    peers.push_back({Space::kPeer, peer, link});
    if (link->needs_polling()) polled_links.push_back(link);
  }
}

}  // namespace hcclx::executor
