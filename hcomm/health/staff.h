// The parts of a node, and the thread that they run on.
#pragma once

#include <future>
#include <list>
#include <optional>
#include <thread>

#include "base/settings.h"
#include "hcomm/health/barriers.h"
#include "hcomm/health/inquiry.h"
#include "hcomm/health/saboteur.h"
#include "hcomm/health/shrinker.h"
#include "transport/net/acceptor.h"

namespace hcclx {

class Staff {
 public:
  Staff(Seat seat, const Settings& settings, const std::vector<Fault>& faults);
  ~Staff();

  // Any thread may call these two.
  void Announce(const wire::Verdict& verdict);
  // Ready when the goodbye is on its way, or has had its time.
  std::future<void> Leave(bool exiting);

  const Roster roster;
  const Duration heartbeat_timeout;
  Saboteur saboteur;
  Reactor reactor;
  LinkConnector link_connector;

  // These belong to the thread.
  Shelf shelf;
  Exchange exchange;
  Ring ring;
  Inquiry inquiry;
  Barriers barriers;
  Shrinker shrinker;

 private:
  // Fails a communicator on all its ranks. The text of `cause` follows this rank's name.
  void Fail(uint64_t communicator, const absl::Status& cause);
  // Likewise for all of this rank's communicators.
  void FailAll(const absl::Status& cause);
  void SayGoodbye(bool exiting, Reactor::Action done);
  void Admit(const Hello& hello, Fd socket);
  void Dispatch(uint32_t from, const wire::Note& note);
  void ServeStatus(FramedConnection& client, const std::string& frame);
  void RefuseDuplicate(FramedConnection& client, const std::string& who);
  void AwaitFlush(Deadline deadline, Reactor::Action done);

  std::optional<Acceptor> acceptor_;
  std::list<std::shared_ptr<FramedConnection>> local_clients_;
  std::optional<wire::Verdict> job_failure_;
  std::thread thread_;
};

}  // namespace hcclx
