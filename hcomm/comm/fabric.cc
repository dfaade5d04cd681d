#include "hcomm/comm/fabric.h"

#include <algorithm>
#include <bit>

#include "hcomm/schedule/tiles.h"

namespace hcclx {
namespace {

constexpr size_t kLargestGpuSlot = 1 << 30;

const Endpoint& EndpointOf(const Node& node, const Membership& membership, uint32_t rank) {
  return node.roster().members[membership.job_ranks[rank]].endpoint;
}

// Ranks count as one server if they could share memory, even when told to use TCP.
Topology TopologyOf(const Node& node, const Membership& membership) {
  std::map<std::pair<std::string, std::string>, uint32_t> servers;
  std::vector<uint32_t> labels;
  for (uint32_t rank = 0; rank < membership.job_ranks.size(); ++rank) {
    const Endpoint& endpoint = EndpointOf(node, membership, rank);
    labels.push_back(
        servers.try_emplace({endpoint.server, endpoint.host_id}, servers.size()).first->second);
  }
  return Topology(labels);
}

std::unique_ptr<GpuSteps> StepsOn(Gpu* gpu, Ledger& ledger) {
  if (gpu == nullptr) return nullptr;
  return std::make_unique<GpuSteps>(
      *gpu, [&ledger](absl::Status cause) { ledger.Fail(std::move(cause)); });
}

// Each step on a card costs a launch, and a mesh has the fewest.
AlgoChoice MeshUnlessForced(AlgoChoice choice) {
  for (Families* families : {&choice.all_reduce, &choice.all_gather, &choice.reduce_scatter,
                             &choice.broadcast, &choice.reduce}) {
    if (families->inner == Family::kAuto) families->inner = Family::kMesh;
  }
  return choice;
}

}  // namespace

absl::StatusOr<std::shared_ptr<Fabric>> Fabric::Create(std::shared_ptr<Node> node,
                                                       Membership membership,
                                                       const Settings& settings, Gpu* gpu) {
  std::vector<const Transport*> transports;
  for (uint32_t peer = 0; peer < membership.job_ranks.size(); ++peer) {
    transports.push_back(ChooseTransport(settings.transport,
                                         EndpointOf(*node, membership, membership.rank),
                                         EndpointOf(*node, membership, peer)));
    if (transports.back() == nullptr) {
      return Error(HCCL_E_PARA, "HCCLX_TRANSPORT is ", settings.transport, ", which does not reach",
                   " rank ", peer, " on another server; set it to auto");
    }
  }
  return std::make_shared<Fabric>(
      Ledger::Open(std::move(node), std::move(membership), settings.exec_timeout),
      std::move(transports), settings, gpu);
}

Fabric::Fabric(std::shared_ptr<Ledger> ledger, std::vector<const Transport*> transports,
               const Settings& settings, Gpu* gpu)
    : ledger_(std::move(ledger)),
      transports_(std::move(transports)),
      gpu_(StepsOn(gpu, *ledger_)),
      buffer_bytes_(settings.buffer_bytes),
      mailboxes_(transports_.size()),
      mailbox_limits_{static_cast<int64_t>(buffer_bytes_)},
      collectives_(SiteOf(Lane::kCollective, settings), gpu_.get()),
      barriers_(SiteOf(Lane::kBarrier, settings), /*gpu=*/nullptr) {
  const Roster& roster = ledger_->node()->roster();
  if (roster.crowded_here) crowding_.emplace(roster.most_ranks_per_core);
  ledger_->SetDrain([this](uint32_t peer) { return MailboxOf(peer).Drain(); });
}

Fabric::~Fabric() {
  ledger_->SetDrain(nullptr);
  ledger_->Close();
  ledger_->node()->link_connector().Forget(ledger_->membership().id);
}

Planner::Site Fabric::SiteOf(Lane lane, const Settings& settings) {
  const Membership& membership = ledger_->membership();
  Machine machine = {.ranks_per_core = ledger_->node()->roster().most_ranks_per_core};
  if (transports_[membership.rank]->uses_network()) machine.inside = kNetworkModel;
  machine.outside = NetworkModelFor(Seconds(ledger_->node()->roster().round_trip));
  const AlgoChoice forced = gpu_ ? MeshUnlessForced(settings.algo) : settings.algo;
  return {.topology = TopologyOf(*ledger_->node(), membership),
          .machine = machine,
          .forced = lane == Lane::kCollective ? forced : AlgoChoice(),
          .rank = membership.rank,
          .slot_bytes = SlotBytes(lane),
          .link_to = [this, lane](uint32_t peer) { return &LinkTo(lane, peer); }};
}

// The same on every rank, because tiles must line up.
size_t Fabric::SlotBytes(Lane lane) const {
  if (lane == Lane::kBarrier) return kSmallestTile;
  const Roster& roster = ledger_->node()->roster();
  const bool networked = std::ranges::any_of(transports_, &Transport::uses_network);
  if (gpu_ && !networked) {
    // Each tile waits for the card. Slots there exist only for what cannot be lent, one or two
    // deep.
    const size_t share = buffer_bytes_ / std::max<size_t>(transports_.size() - 1, 1);
    return std::bit_floor(std::clamp(share, kSmallestTile, kLargestGpuSlot));
  }
  const bool lock_step = networked && lane == Lane::kCollective;
  static_assert(kTilesInFlight == kSlotDepth, "tiles are sized for the slots that a link has");
  return TileBytesFor(transports_.size(), networked, lock_step ? Seconds(roster.round_trip) : 0,
                      buffer_bytes_);
}

Link& Fabric::LinkTo(Lane lane, uint32_t peer) {
  const std::lock_guard lock(mutex_);
  if (const auto found = links_.find({lane, peer}); found != links_.end()) return *found->second;
  Node& node = *ledger_->node();
  const Membership& membership = ledger_->membership();
  const LinkSpec spec = {.self = EndpointOf(node, membership, membership.rank),
                         .peer = EndpointOf(node, membership, peer),
                         .communicator = membership.id,
                         .lane = static_cast<uint16_t>(lane),
                         .slot_bytes = SlotBytes(lane),
                         .gpu = gpu_ && lane != Lane::kBarrier ? &gpu_->gpu() : nullptr};
  const Transport& transport = *transports_[peer];
  Link& link =
      *links_.emplace(std::pair(lane, peer), transport.Connect(node.link_connector(), spec))
           .first->second;
  ledger_->AddLink(lane, peer, transport.name(), link);
  return link;
}

Mailbox& Fabric::OpenMailbox(uint32_t peer) {
  const std::lock_guard lock(mutex_);
  if (mailboxes_[peer] == nullptr) {
    mailboxes_[peer] = &open_mailboxes_.emplace_back(
        LinkTo(Lane::kMessage, peer), SlotBytes(Lane::kMessage), gpu_.get(), mailbox_limits_);
  }
  return *mailboxes_[peer];
}

uint64_t Fabric::PayloadSentOver(absl::string_view transport) const {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [key, link] : links_) {
    if (transport == transports_[key.second]->name()) bytes += link->traffic().payload_sent;
  }
  return bytes;
}

uint64_t Fabric::Activity() const {
  const std::lock_guard lock(mutex_);
  uint64_t activity = collectives_.turn + barriers_.turn;
  for (const auto& [key, link] : links_) {
    activity += link->traffic().payload_sent + link->traffic().moved();
  }
  return activity;
}

}  // namespace hcclx
