#include "test/mixer/rank.h"

#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <list>
#include <set>
#include <stdexcept>

#include "test/mixer/blame.h"
#include "test/mixer/operands.h"
#include "test/mixer/signal_timer.h"

namespace hcclx::test::mixer {
namespace {

// It makes all its calls whatever fails, so communicators that the fault spares must keep working.
class Rank {
 public:
  Rank(const Scenario& scenario, uint32_t rank, SharedState& shared)
      : scenario_(scenario), rank_(rank), shared_(shared), own_(shared.ranks[rank]) {}

  void Run(const std::string& table) {
    Join(table);
    own_.stage = Stage::kCalling;
    for (; own_.round < scenario_.programs[rank_].size(); ++own_.round) RunRound(own_.round);
    for (uint32_t comm = 0; comm < comms_.size(); ++comm) {
      if (comms_[comm] != nullptr) IsHealthy(comm);
    }

    // A stopped rank resumes once all others are here: before they destroy anything, or after.
    const bool leaves_first = Hash(scenario_.seed, 0) % 2 == 0 && rank_ != scenario_.culprit;
    if (leaves_first) DestroyComms();
    own_.stage = Stage::kCallsEnded;
    if (scenario_.fault == Fault::kLongStop && rank_ != scenario_.culprit)
      AwaitAll(Stage::kCallsEnded);
    if (!leaves_first) DestroyComms();

    for (const Operands& operands : refilled_) {
      Report(operands, "ended, but was written to later", operands.FindDifference());
    }
    refilled_.clear();
    for (aclrtStream stream : streams_) Require(aclrtDestroyStream(stream));
    AwaitSignal();
    own_.stage = Stage::kFinished;
  }

 private:
  struct Pending {
    Operands* operands;
    uint32_t stream;
    bool accepted = false;
  };

  void Join(const std::string& table) {
    Require(aclInit(nullptr));
    Require(aclrtSetDevice(static_cast<int32_t>(rank_)));
    streams_.resize(scenario_.streams);
    for (aclrtStream& stream : streams_) Require(aclrtCreateStream(&stream));
    comms_.resize(scenario_.comms.size());
    for (uint32_t comm = 0; comm < comms_.size(); ++comm) {
      HcclCommConfig config;
      HcclCommConfigInit(&config);
      std::snprintf(config.hcclCommName, sizeof(config.hcclCommName), "comm%u", comm);
      std::vector<uint32_t> members = scenario_.comms[comm];
      if (comm == 0) {
        Require(HcclCommInitClusterInfoConfig(table.c_str(), rank_, &config, comms_.data()));
      } else if (const uint32_t own = scenario_.RankIn(comm, rank_); own < members.size()) {
        Require(HcclCreateSubCommConfig(comms_.data(), members.size(), members.data(), comm, own,
                                        &config, &comms_[comm]));
      }
    }
  }

  void RunRound(uint32_t index) {
    std::list<Operands> all;
    std::vector<Pending> calls;
    for (const Call& call : scenario_.programs[rank_][index]) {
      // One stream keeps a communicator's messages in order.
      const uint64_t stream = call.message() ? call.comm + index : Hash(call.seed, rank_, 1);
      calls.push_back({&all.emplace_back(scenario_, call, rank_),
                       static_cast<uint32_t>(stream % streams_.size())});
    }
    if (scenario_.signals() && index == scenario_.fault_round) {
      own_.stage = Stage::kAtFault;
      AwaitAll(Stage::kAtFault);
      if (rank_ == scenario_.culprit) {
        SignalAfterCpuTime(scenario_.fault == Fault::kKill ? SIGKILL : SIGSTOP,
                           scenario_.signal_after_us);
      }
    }
    const bool submitted = Issue(calls, Hash(scenario_.seed, rank_, index + 1) % 4 == 0);

    const bool after_fault = scenario_.fault != Fault::kNone && index >= scenario_.fault_round;
    const uint64_t first = Hash(scenario_.seed, index + 1, rank_) % streams_.size();
    for (uint32_t step = 0; step < streams_.size(); ++step) {
      const uint32_t stream = (first + step) % streams_.size();
      uint32_t comms = 0;
      for (const Pending& call : calls) {
        if (call.stream == stream) comms |= 1U << call.operands->call().comm;
      }
      const bool clean = Succeeded(aclrtSynchronizeStream(streams_[stream]), comms) && submitted;
      for (const Pending& call : calls) {
        if (call.stream != stream) continue;
        // A stream gives one error for all its calls. Those of a healthy communicator succeeded.
        Check(*call.operands, call.accepted && (clean || IsHealthy(call.operands->call().comm)));
        if (after_fault) call.operands->Refill();
      }
    }
    if (after_fault) refilled_.splice(refilled_.end(), all);
  }

  // False if the group's end failed.
  bool Issue(std::vector<Pending>& calls, bool grouped) {
    if (grouped) Require(HcclGroupStart());
    uint32_t comms = 0;
    for (size_t begin = 0, end = 0; begin < calls.size(); begin = end) {
      const Call& call = calls[begin].operands->call();
      HcclComm comm = comms_[call.comm];
      aclrtStream stream = streams_[calls[begin].stream];
      if (!call.message()) own_.collectives_begun[call.comm] = call.number;
      std::vector<HcclSendRecvItem> items;
      while (call.batch != 0 && end < calls.size() &&
             calls[end].operands->call().batch == call.batch) {
        items.push_back(calls[end++].operands->BatchItem());
      }
      const HcclResult code = items.empty()
                                  ? calls[end++].operands->Issue(comm, stream)
                                  : HcclBatchSendRecv(items.data(), items.size(), comm, stream);
      const bool accepted = Succeeded(code, 1U << call.comm);
      for (size_t at = begin; at < end; ++at) calls[at].accepted = accepted;
      comms |= 1U << call.comm;
    }
    return !grouped || Succeeded(HcclGroupEnd(), comms);
  }

  void Check(Operands& operands, bool succeeded) {
    Report(operands, succeeded ? "succeeded" : "failed", operands.Check(succeeded));
    const Call& call = operands.call();
    if (!succeeded || call.op != Op::kBarrier) return;
    for (const uint32_t member : scenario_.comms[call.comm]) {
      if (shared_.ranks[member].collectives_begun[call.comm] >= call.number) continue;
      Report(operands, "succeeded", Text("rank ", member, " of the job has not entered it"));
    }
  }

  void Report(const Operands& operands, const char* outcome, const std::string& problem) {
    if (problem.empty()) return;
    Fail(shared_,
         Text("rank ", rank_, ": ", Describe(operands.call()), " ", outcome, ": ", problem));
  }

  // Judges any error, which comes from one of `comms`.
  bool Succeeded(int code, uint32_t comms) {
    if (code == 0) return true;
    shared_.error_seen = true;
    const char* message = aclGetRecentErrMsg();
    Diagnosis diagnosis = {rank_, comms, 0, message == nullptr ? "" : message};
    const std::string blaming = BlamingPart(diagnosis.text);
    for (uint32_t rank = 0; rank < scenario_.ranks(); ++rank) {
      for (const char* end : {")", ","}) {
        const std::string name = Text("pid ", shared_.ranks[rank].pid.load(), end);
        if (blaming.find(name) != std::string::npos) diagnosis.named |= 1U << rank;
      }
    }
    const char* objection = FindWrongBlame(scenario_, diagnosis);
    if (objection != nullptr && objections_.insert(objection).second) {
      Fail(shared_, Text("rank ", rank_, " got an error, and ", objection, ": ", diagnosis.text));
    }
    return false;
  }

  bool IsHealthy(uint32_t comm) {
    HcclResult error = HCCL_SUCCESS;
    Require(HcclGetCommAsyncError(comms_[comm], &error));
    return Succeeded(error, 1U << comm);
  }

  void DestroyComms() {
    for (uint32_t comm = comms_.size(); comm-- > 0;) {
      Succeeded(HcclCommDestroy(comms_[comm]), 1U << comm);
    }
  }

  // The job's own deadline bounds this.
  void AwaitAll(Stage stage) const {
    for (uint32_t rank = 0; rank < scenario_.ranks(); ++rank) {
      while (shared_.ranks[rank].stage < stage) usleep(stage == Stage::kAtFault ? 200 : 5000);
    }
  }

  const Scenario& scenario_;
  const uint32_t rank_;
  SharedState& shared_;
  SharedState::Rank& own_;
  std::vector<aclrtStream> streams_;
  std::vector<HcclComm> comms_;  // Null where this rank is no member.
  std::list<Operands> refilled_;
  std::set<std::string> objections_;
};

}  // namespace

void Fail(SharedState& shared, const std::string& what) {
  std::fputs(Text("FAILED: ", what, "\n").c_str(), stderr);
  shared.failed = true;
}

void RunRank(const Scenario& scenario, uint32_t rank, const std::string& table,
             SharedState& shared) {
  try {
    Rank(scenario, rank, shared).Run(table);
  } catch (const std::runtime_error& error) {
    Fail(shared, Text("rank ", rank, ": ", error.what()));
  }
}

}  // namespace hcclx::test::mixer
