// Each rank watches the next two that are not lost, and passes news to those and to the two before.
// So its traffic does not grow with the job, and one stopped rank holds no news up. Used on the
// node's thread alone.
#pragma once

#include <deque>
#include <set>
#include <vector>

#include "hcomm/health/exchange.h"
#include "hcomm/health/shelf.h"

namespace hcclx {

class Ring {
 public:
  Ring(Reactor& reactor, const Roster& roster, Exchange& exchange, Shelf& shelf, Duration timeout);

  // `on_beat` runs at each heartbeat for each open book.
  void Start(std::function<void(const std::shared_ptr<Book>&)> on_beat);

  // News is passed on first, and only then put in the books.
  void Learn(const wire::Loss& loss);
  void Learn(const wire::Verdict& verdict);
  bool judged(uint64_t communicator) const;
  // Tells a new book the old news.
  void Brief(Book& book) const;

  // A rank that was shrunk away may be on the other side of a partition, where we seem silent.
  void Distrust(uint32_t job_rank) { distrusted_.insert(job_rank); }

  void SayGoodbye(bool exiting);

 private:
  std::vector<uint32_t> Neighbours(bool ahead) const;
  void AwaitGoodbye(wire::Loss loss);
  void Repair();
  void Spread(const wire::Note& note);
  void TickAfter(Duration length);
  void Tick(Duration length);

  Reactor& reactor_;
  const Roster& roster_;
  Exchange& exchange_;
  Shelf& shelf_;
  const Duration timeout_;
  const Duration tick_;
  const Duration idle_tick_;
  std::function<void(const std::shared_ptr<Book>&)> on_beat_;
  std::set<uint32_t> neighbours_;
  std::set<uint32_t> distrusted_;
  std::deque<wire::Verdict> verdicts_;  // The latest, also of communicators that are not ours.
};

}  // namespace hcclx
