// Tracing among threads of one process, and the profiler's refusals.
#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "acl/acl.h"
#include "acl/acl_prof.h"
#include "hcomm/trace/format.h"
#include "test/support/job.h"

namespace hcclx::test {
namespace {

class Profiler : public testing::Test {
 protected:
  ~Profiler() override { std::filesystem::remove_all(folder_); }

  aclError Init() const { return aclprofInit(folder_.data(), folder_.size()); }

  // The sequence numbers of each rank's finished calls.
  std::map<uint32_t, std::vector<uint64_t>> Recorded() const {
    std::ifstream file(std::filesystem::directory_iterator(folder_)->path());
    std::vector<trace::TraceMember> members(trace::kTraceMembers);
    file.seekg(sizeof(trace::TraceHeader));
    file.read(reinterpret_cast<char*>(members.data()),
              trace::kTraceMembers * sizeof(trace::TraceMember));
    std::map<uint32_t, std::vector<uint64_t>> sequences;
    for (trace::TraceRecord record; file.read(reinterpret_cast<char*>(&record), sizeof(record));) {
      if (record.kind != trace::TraceRecord::Kind::kDone) continue;
      sequences[members.at(record.member - 1).rank].push_back(record.sequence);
    }
    return sequences;
  }

  const std::string folder_ = testing::TempDir() + "profile-" + std::to_string(getpid());
};

TEST_F(Profiler, EachThreadSwitchesItsOwnDevice) {
  RunJob({.size = 3}, [&](Rank& rank) {
    if (rank.id == 0) {
      EXPECT_OK(Init());
    }
    rank.Barrier();
    aclprofConfig* config =
        aclprofCreateConfig(&rank.id, 1, ACL_AICORE_PIPE_UTILIZATION, nullptr, ACL_PROF_HCCL_TRACE);
    for (uint32_t call = 1; call <= 4; ++call) {
      if (call == rank.id + 1) {
        EXPECT_OK(aclprofStart(config));
      }
      uint32_t value = call * rank.id;
      EXPECT_OK(HcclAllReduce(&value, &value, 1, HCCL_DATA_TYPE_UINT32, HCCL_REDUCE_SUM, rank.comm,
                              rank.stream));
      // A call that is already queued is still recorded.
      if (call == 3) {
        EXPECT_OK(aclprofStop(config));
      }
      rank.Synchronize();
      EXPECT_EQ(value, call * 3);
    }
    EXPECT_OK(aclprofDestroyConfig(config));
  });
  const std::map<uint32_t, std::vector<uint64_t>> expected = {
      {0, {1, 2, 3}}, {1, {2, 3}}, {2, {3}}};
  EXPECT_EQ(Recorded(), expected);
}

TEST_F(Profiler, RefusesCallsOutOfOrder) {
  RunJob({.size = 1, .connects = false}, [&](Rank& /*rank*/) {
    uint32_t devices[] = {0, 5000};
    EXPECT_EQ(aclprofCreateConfig(devices, 2, ACL_AICORE_PIPE_UTILIZATION, nullptr, 0), nullptr);
    aclprofConfig* config =
        aclprofCreateConfig(devices, 1, ACL_AICORE_PIPE_UTILIZATION, nullptr, 0);
    EXPECT_TRUE(Refused(aclprofStart(config), ACL_ERROR_UNINITIALIZE, "aclprofInit"));
    EXPECT_TRUE(Refused(aclprofFinalize(), ACL_ERROR_UNINITIALIZE));
    EXPECT_OK(Init());
    EXPECT_TRUE(Refused(Init(), ACL_ERROR_REPEAT_INITIALIZE));
    EXPECT_TRUE(Refused(aclprofStop(config), ACL_ERROR_INVALID_PARAM, "not been started"));
    EXPECT_OK(aclprofDestroyConfig(config));
    EXPECT_TRUE(Refused(aclprofStart(config), ACL_ERROR_INVALID_PARAM, "destroyed"));
    EXPECT_OK(aclprofFinalize());
  });
}

TEST_F(Profiler, NoRoomForTheFileIsAnErrorThatLeavesNothing) {
  RunJob({.size = 1, .connects = false}, [&](Rank& /*rank*/) {
    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    limit.rlim_cur = 4 << 20;
    setrlimit(RLIMIT_FSIZE, &limit);
    EXPECT_TRUE(Refused(Init(), ACL_ERROR_INVALID_FILE, "File too large"));
  });
  EXPECT_TRUE(std::filesystem::is_empty(folder_));
}

}  // namespace
}  // namespace hcclx::test
