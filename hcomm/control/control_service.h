// A rank's service thread, and the sockets that all its communicators share.
#pragma once

#include <atomic>
#include <future>
#include <list>
#include <optional>
#include <thread>

#include "hcomm/config/settings.h"
#include "hcomm/control/host_barrier.h"
#include "hcomm/control/shrinker.h"
#include "hcomm/control/socket_closer.h"
#include "hcomm/control/stall_prober.h"
#include "transport/net/acceptor.h"

namespace hcclx::control {

// Any thread but its own may call these, or drop the last reference.
class ControlService : public std::enable_shared_from_this<ControlService> {
 public:
  // Serves the listeners. The last reference sends the exit report, so that no peer takes this rank
  // for dead.
  static absl::StatusOr<std::shared_ptr<ControlService>> Start(bootstrap::BootstrapResult bootstrap,
                                                               const config::Settings& settings);
  ~ControlService();

  // The services, by job, on which a new communicator from root info could run instead of starting
  // its own. They are on this device, were started alike, and can still reach all living ranks.
  static std::map<uint64_t, std::shared_ptr<ControlService>> Shareable(
      int32_t device, const config::Settings& settings);
  // Keeps `other` running for as long as this one. At most once.
  void Retain(std::shared_ptr<ControlService> other) { retained_ = std::move(other); }

  const PeerTable& peer_table() const { return peer_table_; }
  transport::LinkConnector& link_connector() { return link_connector_; }
  // True in a forked child, which has neither the thread nor the sockets.
  bool inherited() const { return generation_ != ForkGeneration(); }

  // The CommHealth may be used only while the service is held too.
  std::shared_ptr<CommHealth> Open(Membership membership, Duration exec_timeout);
  // This rank leaves the communicator on purpose.
  void Close(CommHealth& health);

  // These three block, and take one call per communicator at a time.
  absl::Status HostBarrier(const std::shared_ptr<CommHealth>& health, Duration timeout);
  // Agrees with the other survivors on a new communicator, as Shrinker::Begin does.
  Shrinker::Result Shrink(const std::shared_ptr<CommHealth>& health, Duration timeout,
                          uint64_t grown_job);
  // After Close: an error if a neighbour's calls have differed from this rank's.
  absl::Status CompareLastCalls(const std::shared_ptr<CommHealth>& health);

  // Ready when the exit report is on its way, or has had its time.
  std::future<void> Leave(bool exiting);

 private:
  ControlService(bootstrap::BootstrapResult bootstrap, const config::Settings& settings,
                 const std::vector<fault::Fault>& faults);

  // Fails a communicator on all its ranks. The text of `cause` follows this rank's name.
  void Fail(uint64_t communicator, const absl::Status& cause);
  // Likewise for all of this rank's communicators.
  void FailAll(const absl::Status& cause);
  void SendExitReport(bool exiting, Reactor::Action done);
  void Admit(const transport::Hello& hello, Fd socket);
  void Dispatch(uint32_t from, const wire::ControlMessage& message);
  void ServeStatus(FramedConnection& client, const std::string& frame);
  void RefuseDuplicate(FramedConnection& client, const std::string& who);
  void AwaitFlush(Deadline deadline, Reactor::Action done);

  const uint32_t generation_ = ForkGeneration();
  const PeerTable peer_table_;
  const config::Settings settings_;
  std::atomic<bool> shareable_;
  std::shared_ptr<ControlService> retained_;
  fault::FaultInjector fault_injector_;
  Reactor reactor_;
  transport::LinkConnector link_connector_;

  // These belong to the thread.
  CommRegistry registry_;
  ControlConnections connections_;
  HeartbeatRing ring_;
  StallProber prober_;
  HostBarriers barriers_;
  Shrinker shrinker_;
  SocketCloser socket_closer_;
  std::optional<transport::Acceptor> acceptor_;
  std::list<std::shared_ptr<FramedConnection>> local_clients_;
  std::optional<wire::CommFailure> job_failure_;
  std::thread thread_;
};

}  // namespace hcclx::control
