#include "hcomm/comm/comm_resources.h"

#include <algorithm>
#include <bit>
#include <set>

#include "base/log.h"
#include "base/text.h"
#include "device/gpu.h"
#include "hcomm/schedule/tiles.h"

namespace hcclx::comm {
namespace {

constexpr size_t kLargestGpuSlot = 1 << 30;

const transport::Endpoint& EndpointOf(const bootstrap::PeerTable& peer_table,
                                      const Membership& membership, uint32_t rank) {
  return peer_table.members[membership.job_ranks[rank]].endpoint;
}

// Ranks count as one server if they could share memory, even when told to use TCP.
schedule::Topology TopologyOf(const bootstrap::PeerTable& peer_table,
                              const Membership& membership) {
  std::map<std::pair<std::string, std::string>, uint32_t> servers;
  std::vector<uint32_t> labels;
  for (uint32_t rank = 0; rank < membership.job_ranks.size(); ++rank) {
    const transport::Endpoint& endpoint = EndpointOf(peer_table, membership, rank);
    labels.push_back(
        servers.try_emplace({endpoint.server, endpoint.host_id}, servers.size()).first->second);
  }
  return schedule::Topology(labels);
}

// Each step on a GPU costs a launch, and a mesh has the fewest.
config::AlgoChoice MeshUnlessForced(config::AlgoChoice choice) {
  for (config::Families& families : choice) {
    if (families.inner == config::Family::kAuto) families.inner = config::Family::kMesh;
  }
  return choice;
}

}  // namespace

absl::StatusOr<std::shared_ptr<CommResources>> CommResources::Create(
    const std::shared_ptr<ControlService>& service, Membership membership, const Settings& settings,
    device::Device& device) {
  std::vector<const transport::Transport*> transports;
  for (uint32_t peer = 0; peer < membership.job_ranks.size(); ++peer) {
    transports.push_back(transport::ChooseTransport(
        settings.transport, EndpointOf(service->peer_table(), membership, membership.rank),
        EndpointOf(service->peer_table(), membership, peer)));
    if (transports.back() == nullptr) {
      return Error(HCCL_E_PARA, "HCCLX_TRANSPORT is ", settings.transport, ", which does not reach",
                   " rank ", peer, " on another server; set it to auto");
    }
  }
  for (const transport::Transport* transport : std::set(transports.begin(), transports.end())) {
    if (transport->prepare == nullptr) continue;
    HCCLX_RETURN_IF_ERROR(
        transport->prepare(service->link_connector(), service->peer_table().self().endpoint));
  }
  const CommControl control = {service,
                               service->Open(std::move(membership), settings.exec_timeout)};
  try {
    return std::make_shared<CommResources>(control, std::move(transports), settings, device);
  } catch (...) {
    service->Close(*control.health);
    throw;
  }
}

CommResources::CommResources(CommControl control,
                             std::vector<const transport::Transport*> transports,
                             const Settings& settings, device::Device& device)
    : control_(std::move(control)),
      peer_table_(control_.service->peer_table()),
      transports_(std::move(transports)),
      topology_(TopologyOf(peer_table_, health().membership)),
      device_(device),
      buffer_bytes_(settings.buffer_bytes),
      p2p_queues_(transports_.size()),
      p2p_limits_{static_cast<int64_t>(buffer_bytes_)},
      collectives_(PlannerInputOf(TrafficClass::kCollective, settings), device),
      barriers_(PlannerInputOf(TrafficClass::kBarrier, settings), device::HostDevice()) {
  if (peer_table_.oversubscribed_here) oversubscription_.emplace(peer_table_.most_ranks_per_core);
  health().SetDrain([this](uint32_t peer) { return P2pQueueOf(peer).Drain(); });
}

CommResources::~CommResources() {
  if (control_.service->inherited()) return;
  health().SetDrain(nullptr);
  control_.service->Close(health());
}

Planner::Input CommResources::PlannerInputOf(TrafficClass traffic_class, const Settings& settings) {
  const Membership& membership = health().membership;
  const schedule::Machine machine = {transport::ModelWithinServer(settings.transport),
                                     schedule::NetworkModelFor(Seconds(peer_table_.round_trip)),
                                     peer_table_.most_ranks_per_core};
  const config::AlgoChoice forced =
      device_.traits.is_host ? settings.algo : MeshUnlessForced(settings.algo);
  return {.topology = topology_,
          .machine = machine,
          .forced = traffic_class == TrafficClass::kCollective ? forced : config::AlgoChoice(),
          .rank = membership.rank,
          .slot_bytes = SlotBytes(traffic_class),
          .link_to = [this, traffic_class](uint32_t peer) { return &LinkTo(traffic_class, peer); }};
}

// The same on every rank, because tiles must line up.
size_t CommResources::SlotBytes(TrafficClass traffic_class) const {
  if (traffic_class == TrafficClass::kBarrier) return schedule::kSmallestTile;
  const bool networked = std::ranges::any_of(transports_, &transport::Transport::uses_network);
  if (!device_.traits.is_host && !networked) {
    // Each tile waits for the GPU, so it is as large as the slots to all peers allow.
    const size_t share =
        buffer_bytes_ / (transport::kSlotDepth * std::max<size_t>(transports_.size() - 1, 1));
    return std::bit_floor(std::clamp(share, schedule::kSmallestTile, kLargestGpuSlot));
  }
  const bool awaits_answers = networked && traffic_class == TrafficClass::kCollective;
  static_assert(schedule::kTilesInFlight == transport::kSlotDepth,
                "tiles are sized for the slots that a link has");
  return schedule::TileBytesFor(transports_.size(), networked,
                                awaits_answers ? Seconds(peer_table_.round_trip) : 0,
                                buffer_bytes_);
}

Link& CommResources::LinkTo(TrafficClass traffic_class, uint32_t peer) {
  const std::lock_guard lock(mutex_);
  if (const auto found = links_.find({traffic_class, peer}); found != links_.end())
    return *found->second;
  const Membership& membership = health().membership;
  const transport::LinkSpec spec = {.self = EndpointOf(peer_table_, membership, membership.rank),
                                    .peer = EndpointOf(peer_table_, membership, peer),
                                    .communicator = membership.id,
                                    .traffic_class = static_cast<uint16_t>(traffic_class),
                                    .slot_bytes = SlotBytes(traffic_class),
                                    .gpu = traffic_class == TrafficClass::kBarrier
                                               ? nullptr
                                               : dynamic_cast<device::Gpu*>(&device_)};
  const transport::Transport& transport = *transports_[peer];
  Link& link = *links_
                    .emplace(std::pair(traffic_class, peer),
                             transport.connect(control_.service->link_connector(), spec))
                    .first->second;
  constexpr const char* kContents[] = {"collectives", "barriers", "messages"};
  Log(LogLevel::kDebug, "rank ", membership.rank, " of ", Quoted(membership.name), " reaches rank ",
      peer, " over ", transport.name, " for ", kContents[static_cast<size_t>(traffic_class)],
      ", in tiles of ", spec.slot_bytes, " bytes");
  health().AddLink(traffic_class, peer, transport.name, link);
  return link;
}

P2pQueue& CommResources::OpenP2pQueue(uint32_t peer) {
  const std::lock_guard lock(mutex_);
  if (p2p_queues_[peer] == nullptr) {
    p2p_queues_[peer] = &open_p2p_queues_.emplace_back(
        LinkTo(TrafficClass::kP2p, peer), SlotBytes(TrafficClass::kP2p), device_, p2p_limits_);
  }
  return *p2p_queues_[peer];
}

uint64_t CommResources::PayloadSentOver(absl::string_view transport) const {
  const std::lock_guard lock(mutex_);
  uint64_t bytes = 0;
  for (const auto& [key, link] : links_) {
    if (transport.empty() || transport == transports_[key.second]->name)
      bytes += link->traffic().payload_sent;
  }
  return bytes;
}

bool CommResources::Revoking() const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(links_, [](const auto& link) { return link.second->revoking.load(); });
}

uint64_t CommResources::Activity() const {
  const std::lock_guard lock(mutex_);
  uint64_t activity = collectives_.turn + barriers_.turn;
  for (const auto& [key, link] : links_) {
    activity += link->traffic().payload_sent + link->traffic().moved();
  }
  return activity;
}

}  // namespace hcclx::comm
