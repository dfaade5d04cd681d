// Each rule of the diagnosis, on snapshots made by hand. Rank 0 of four waits for rank 1.
#include "hcomm/health/diagnosis.h"

#include <gtest/gtest.h>

#include "absl/strings/match.h"

namespace hcclx::health {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;
using Kind = WaitReason::Kind;

constexpr Clock::time_point kStart = Clock::time_point() + 1000s;

Call CallOf(Operation operation, uint64_t count = 8) {
  return {.signature = {.sequence = operation == Operation::kSendRecv ? 0U : 5U,
                        .count = count,
                        .operation = static_cast<uint8_t>(operation)},
          .peer = 1};
}

class Diagnosis : public testing::Test {
 protected:
  Diagnosis() {
    stall_.id = 42;
    stall_.call = CallOf(Operation::kAllReduce);
    stall_.since = kStart;
    stall_.wait_reason.kind = Kind::kReceiving;
    stall_.wait_reason.peer = 1;
    for (const uint32_t rank : job_ranks_)
      peers_.members.push_back({.host_name = "h", .pid = 100 + rank});
  }

  void Exit(uint32_t rank, wire::PeerExit::Kind kind, Duration at) {
    wire::PeerExit peer_exit;
    peer_exit.set_kind(kind);
    state_.RecordExit(rank, peer_exit, kStart + at);
  }

  void Receive(const wire::Reply* reply) {
    stall_.peer_state = InterpretReply({stall_, state_.namer, 7, 0, stats_}, reply);
  }

  // The reply of a rank 1 whose latest collective has this number.
  static wire::Reply ReplyAfter(uint64_t issued) {
    wire::Reply reply;
    reply.add_reports()->set_communicator(7);
    reply.mutable_reports(0)->set_issued(issued);
    return reply;
  }

  absl::Status At(Duration time) const { return Diagnose(snapshot_, kStart + time); }

  // Nothing just before `time`, and this error just after it.
  void ExpectFrom(Duration time, HcclResult code, const std::string& text) const {
    EXPECT_EQ(At(time - 1ms), absl::OkStatus());
    ExpectAt(time + 1ms, code, text);
  }

  void ExpectAt(Duration time, HcclResult code, const std::string& text) const {
    EXPECT_EQ(HcclCodeOf(At(time)), code);
    EXPECT_TRUE(absl::StrContains(At(time).message(), text)) << At(time);
  }

  bootstrap::PeerTable peers_;
  const std::vector<uint32_t> job_ranks_ = {0, 1, 2, 3};
  FailureState state_ = {{peers_, job_ranks_}, 7};
  Stall stall_;
  wire::LinkStats stats_;
  StallSnapshot snapshot_ = {stall_, state_, 0, 600s, 30s, false, true};
};

TEST_F(Diagnosis, AMismatchOfCollectivesAwaitsTheOtherRanks) {
  stall_.mismatch = {stall_.call, CallOf(Operation::kAllReduce, 9)};
  stall_.fault_at = kStart + 1s;
  ExpectFrom(2700ms, HCCL_E_PARA,
             "disagree on the count: rank 1 (host h, pid 101) called allreduce 5 (9");
}

TEST_F(Diagnosis, AMismatchOfMessagesFailsAtOnce) {
  stall_.call = CallOf(Operation::kSendRecv);
  stall_.mismatch = {stall_.call, CallOf(Operation::kSendRecv, 9)};
  stall_.fault_at = kStart;
  ExpectAt(0s, HCCL_E_PARA, "disagree on the count");
}

TEST_F(Diagnosis, AnExitedPeersLastBytesGetTimeToArrive) {
  Exit(1, wire::PeerExit::DIED, 1s);
  ExpectFrom(1100ms, HCCL_E_REMOTE, "rank 1 (host h, pid 101) died");
  stall_.link_is_socket = true;
  ExpectFrom(1400ms, HCCL_E_REMOTE, "died");
}

TEST_F(Diagnosis, TheFirstDeathIsNamedBeforeTheExitThatFollowed) {
  Exit(3, wire::PeerExit::DIED, 1s);
  Exit(1, wire::PeerExit::LEFT, 2s);
  ExpectFrom(2100ms, HCCL_E_REMOTE, "rank 3 (host h, pid 103) died; after that, rank 1");
}

TEST_F(Diagnosis, AReceiveThatDestroyingWillDropOutlastsThePeersExit) {
  stall_.call = CallOf(Operation::kSendRecv);
  stall_.call.receives = snapshot_.closing = true;
  Exit(1, wire::PeerExit::LEFT, 0s);
  ExpectFrom(2 * kDrainTimeout, HCCL_E_REMOTE, "has destroyed the communicator");
}

TEST_F(Diagnosis, AThirdRanksExitCountsOnlyIfTheCallNeededItAndThePeerCameLater) {
  Exit(2, wire::PeerExit::LEFT, 1s);
  const wire::Reply reply = ReplyAfter(4);
  Receive(&reply);
  stall_.answered_at = kStart + 1s;
  EXPECT_EQ(At(3s), absl::OkStatus());
  stall_.answered_at = kStart + 2s;
  ExpectAt(3s, HCCL_E_REMOTE, "rank 2 (host h, pid 102) has destroyed");
  stall_.call = CallOf(Operation::kBroadcast);
  EXPECT_EQ(At(3s), absl::OkStatus());
}

TEST_F(Diagnosis, ABrokenLinkIsBlamedOnceThePeerIsKnownToLiveOrTimeIsUp) {
  stall_.link_error = Error(HCCL_E_TCP_TRANSFER, "reset");
  stall_.fault_at = kStart + 1s;
  ExpectFrom(2700ms, HCCL_E_TCP_TRANSFER, "to rank 1 (host h, pid 101) broke: reset");
  stall_.answered_at = stall_.fault_at;
  ExpectAt(1s, HCCL_E_TCP_TRANSFER, "broke");
}

TEST_F(Diagnosis, BytesThatNeverArriveFailACollectiveAfterTheHeartbeatTimeout) {
  stall_.link_is_socket = true;
  stats_.set_wire_received(100);
  wire::Reply reply = ReplyAfter(5);
  reply.mutable_reports(0)->add_links()->set_wire_sent(164);
  Receive(&reply);
  stall_.stuck_at = kStart + 1s;
  ExpectFrom(31s, HCCL_E_NETWORK, "64 bytes sent and not received");
  stall_.call = CallOf(Operation::kSendRecv);
  EXPECT_EQ(At(599s), absl::OkStatus());
}

TEST_F(Diagnosis, ACycleIsADeadlockOnlyIfEveryHopIsCertainAndItLasts) {
  wire::Reply reply = ReplyAfter(5);
  reply.set_queued_behind(true);
  wire::Hop& peers_wait = *reply.mutable_elsewhere()->add_chain();
  reply.mutable_elsewhere()->add_chain()->add_stalls(stall_.id);
  stall_.stuck_at = kStart;
  stall_.answered_at = kStart + 3s;
  Receive(&reply);
  EXPECT_EQ(At(3s), absl::OkStatus());
  peers_wait.set_certain(true);
  Receive(&reply);
  ExpectAt(3s, HCCL_E_TIMEOUT, "deadlock: rank 1 (host h, pid 101) has issued but is not running");
  stall_.answered_at = kStart + 1s;
  EXPECT_EQ(At(3s), absl::OkStatus());
}

TEST_F(Diagnosis, ATimeoutSaysWhatIsKnownOfThePeer) {
  ExpectFrom(600s, HCCL_E_TIMEOUT, "rank 1 (host h, pid 101) has not answered yet");
  Receive(nullptr);
  ExpectFrom(600s, HCCL_E_TIMEOUT, "may be stopped or cut off");
  wire::Reply reply;
  Receive(&reply);
  ExpectFrom(600s, HCCL_E_TIMEOUT, "has not created the communicator");
  reply = ReplyAfter(4);
  reply.set_last_error("oops");
  Receive(&reply);
  ExpectFrom(
      600s, HCCL_E_TIMEOUT,
      "has not entered allreduce 5 (8 int8, sum); it has made no call; its last error was: oops");
}

TEST_F(Diagnosis, APeerBlockedInTheSameCallPassesItsCauseOn) {
  wire::Reply reply = ReplyAfter(5);
  wire::Wait& wait = *reply.mutable_reports(0)->add_waits();
  wait.mutable_call()->set_sequence(5);
  wait.add_chain()->set_text("rank 3 is late");
  Receive(&reply);
  ExpectFrom(600s, HCCL_E_TIMEOUT, "(HCCL_EXEC_TIMEOUT): rank 3 is late");
}

TEST_F(Diagnosis, AQueuedCallTimesOutLast) {
  stall_.wait_reason = {};
  Exit(0, wire::PeerExit::LEFT, 0s);
  EXPECT_EQ(At(9999s), absl::OkStatus());
  snapshot_.some_wait_for_a_peer = false;
  ExpectFrom(600s + kLastToTimeOut, HCCL_E_TIMEOUT, "queued behind an earlier call");
}

TEST_F(Diagnosis, WithNoTimeoutASlowPeerIsNeverAFault) {
  snapshot_.exec_timeout = kForever;
  EXPECT_EQ(At(std::chrono::hours(24 * 365)), absl::OkStatus());
}

}  // namespace
}  // namespace hcclx::health
