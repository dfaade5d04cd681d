#include "base/cpu_quota.h"

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>

namespace hcclx {
namespace {

class Quota : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const char* text) const {
    const std::filesystem::path path = root_ + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << "\n";
  }

  CpuQuota Of(const char* membership) const {
    Write("/proc/self/cgroup", membership);
    return ReadCpuQuota(root_).value_or(CpuQuota());
  }

  std::string root_ = testing::TempDir() + "cgroup-XXXXXX";
};

TEST_F(Quota, TheTightestAncestorBinds) {
  Write("/sys/fs/cgroup/pod/cpu.max", "250000 100000");
  Write("/sys/fs/cgroup/pod/free/cpu.max", "max 100000");
  Write("/sys/fs/cgroup/pod/wide/cpu.max", "800000 100000");
  Write("/sys/fs/cgroup/pod/narrow/cpu.max", "25000 50000");
  EXPECT_EQ(Of("0::/pod/free").cores, 2.5);
  EXPECT_EQ(Of("0::/pod/wide").cores, 2.5);
  EXPECT_EQ(Of("0::/pod/narrow").cores, 0.5);
  EXPECT_EQ(Of("0::/pod/free").group, Of("0::/pod/wide").group);
  EXPECT_NE(Of("0::/pod/free").group, Of("0::/pod/narrow").group);
  EXPECT_EQ(Of("0::/elsewhere").group, 0);
}

TEST_F(Quota, AVersion1ContainerSeesItsGroupAsTheRoot) {
  const char* membership = "5:cpuset:/docker/a\n4:cpu,cpuacct:/docker/a\n0::/";
  Write("/sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
  EXPECT_EQ(Of(membership).group, 0);
  Write("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000");
  EXPECT_EQ(Of(membership).cores, 2);
  EXPECT_EQ(Of("5:cpuset:/docker/a").group, 0);
}

}  // namespace
}  // namespace hcclx
