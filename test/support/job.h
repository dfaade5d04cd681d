// Starts real ranks for a test of the C interface.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "hccl/hcclx.h"

// For HcclResult and aclError alike.
#define EXPECT_OK(call) EXPECT_EQ(static_cast<int>(call), 0) << ::hcclx::test::RecentError()

namespace hcclx::test {

// What aclGetRecentErrMsg has to say, which clears it.
std::string RecentError();

// Succeeds if a call returned `expected` and left a message that contains `cause`.
testing::AssertionResult Refused(int result, int expected, const std::string& cause = "");

// Those that this rank has sent over: "", "dma", "tcp" or "dma+tcp".
std::string TransportsUsed(HcclComm comm);

enum class Ranks : bool { kThreads, kProcesses };

struct Job {
  uint32_t size = 2;
  Ranks ranks = Ranks::kThreads;
  std::map<std::string, std::string> environment;
  // One server starts from root info. Several take ranks in turn, and start from a rank table.
  uint32_t servers = 1;
  bool connects = true;  // Otherwise Rank::comm is left null.
};

struct SharedState;

// A thread that is bound to device `id`.
struct Rank {
  // Waits for all ranks, without the library's help.
  void Barrier() const;
  // Every rank calls it, and gets the same new one.
  HcclRootInfo ShareRootInfo() const;
  // Whether every rank passes the same value.
  bool AllAgree(uint64_t value) const;
  // The sum of what every rank passes.
  uint64_t Total(uint64_t value) const;
  void Synchronize() const;

  uint32_t id;
  uint32_t size;
  std::string table;  // The path of a rank table for this job.
  SharedState* shared_state;
  aclrtStream stream = nullptr;
  HcclComm comm = nullptr;  // Destroyed after the body.
};

// Runs `body` on every rank, in child processes: each job gets a fresh runtime and environment, so
// the test itself must never call the library. The first failure on any rank ends the job and fails
// the test.
void RunJob(const Job& job, const std::function<void(Rank&)>& body);

}  // namespace hcclx::test
