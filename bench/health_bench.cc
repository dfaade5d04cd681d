// What the checks add to every call, and to every poll of a call that has to wait.
#include <benchmark/benchmark.h>

#include "hcomm/health/ledger.h"

namespace hcclx {
namespace {

std::shared_ptr<Ledger> LoneLedger() {
  Seat seat;
  seat.roster.members.resize(1);
  return Ledger::Open(Node::Start(std::move(seat), Settings()).value(),
                      {.id = 1, .name = "bench", .job_ranks = {0}}, kForever);
}

// Numbers and records a call, and compares the signatures of its messages.
void CheckCall(benchmark::State& state) {
  const std::shared_ptr<Ledger> ledger = LoneLedger();
  Call call;
  for ([[maybe_unused]] auto iteration : state) {
    call.signature.sequence = ledger->next_sequence();
    ledger->Issued(call);
    Vigil vigil;
    benchmark::DoNotOptimize(vigil);
    benchmark::DoNotOptimize(ledger->troubled());
    for (int64_t message = 0; message < state.range(0); ++message) {
      Signature theirs = call.signature;
      benchmark::DoNotOptimize(theirs);
      benchmark::DoNotOptimize(theirs == call.signature);
    }
    vigil.Advanced();
    ledger->Completed(call);
  }
}
BENCHMARK(CheckCall)->ArgName("messages")->Arg(1)->Arg(7);

void CheckBlockedPoll(benchmark::State& state) {
  const std::shared_ptr<Ledger> ledger = LoneLedger();
  const Call call;
  const Obstacle obstacle;
  Vigil vigil;
  for ([[maybe_unused]] auto iteration : state) {
    benchmark::DoNotOptimize(vigil.Blocked(*ledger, call, obstacle, nullptr).ok());
  }
  vigil.Advanced();
}
BENCHMARK(CheckBlockedPoll);

}  // namespace
}  // namespace hcclx
