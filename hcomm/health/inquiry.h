// Asks peers why this rank's calls are blocked, and settles disputes. Used on the node's thread
// alone, and idle while nothing is stalled.
#pragma once

#include <set>

#include "hcomm/health/ring.h"

namespace hcclx {

class Inquiry {
 public:
  Inquiry(Reactor& reactor, const Roster& roster, Exchange& exchange, Shelf& shelf, Ring& ring)
      : reactor_(reactor), roster_(roster), exchange_(exchange), shelf_(shelf), ring_(ring) {}

  // Runs the errands of all stalls, and goes on doing so until there are none.
  void Wake();

  // Complaints all go to the lowest rank, so that one census is taken and not one per rank.
  void Hear(const wire::Complaint& complaint);

  // Compares a communicator's latest calls with those of the ranks on either side, if that is due.
  // Of two neighbours, the later to ask sees what both have called.
  void CompareLastCalls(const std::shared_ptr<Book>& book, const std::function<void()>& done);

  // Sets a peer's messages aside for as long as they keep coming.
  void Drain(uint64_t communicator, uint32_t peer);

 private:
  void Complain(const wire::Complaint& complaint);
  void AwaitVerdict(const std::shared_ptr<Book>& book, const wire::Verdict& fallback,
                    Deadline deadline, const std::function<void()>& done);
  void KeepDraining(uint64_t communicator, uint32_t peer, Clock::time_point moved_at);
  void Run(const std::shared_ptr<Book>& book, const Book::Errand& errand);
  void TakeCensus(const wire::Complaint& complaint, Deadline deadline);
  void Weigh(const wire::Complaint& complaint, Deadline deadline, const Exchange::Answers& answers);

  Reactor& reactor_;
  const Roster& roster_;
  Exchange& exchange_;
  Shelf& shelf_;
  Ring& ring_;
  bool timer_set_ = false;
  std::set<uint64_t> in_census_;
  std::set<std::pair<uint64_t, uint32_t>> draining_;
};

}  // namespace hcclx
