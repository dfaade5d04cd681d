#include "test/support/job.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <set>
#include <thread>
#include <vector>

#include "test/support/sanitizers.h"

namespace hcclx::test {

struct SharedState {
  pthread_barrier_t barrier;
  HcclRootInfo root_info;
  std::array<uint64_t, 64> values;
};

namespace {

constexpr unsigned kJobSeconds = 300;

class ExitOnFailure : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) _exit(1);
  }
};

// The servers' names are unique, so that no other job takes this one's ranks for its own.
std::string WriteTable(const Job& job) {
  static int tables = 0;
  const std::string name = "hcclx-" + std::to_string(getpid()) + "-" + std::to_string(++tables);
  std::string path = testing::TempDir() + name + ".json";
  // The default port is among those that any other program's connection may take.
  const int port = 20'000 + getpid() % 10'000;
  std::ofstream file(path);
  file << R"({"version": "1.0", "status": "completed", "server_list": [)";
  for (uint32_t server = 0; server < job.servers; ++server) {
    file << (server > 0 ? "," : "") << R"({"host_ip": "127.0.0.1", "server_id": ")" << name << "-"
         << server << R"(", "device": [)";
    for (uint32_t rank = server; rank < job.size; rank += job.servers) {
      file << (rank > server ? "," : "") << R"({"device_id": ")" << rank << R"(", "rank_id": ")"
           << rank << R"(", "host_port": ")" << port << R"("})";
    }
    file << "]}";
  }
  file << "]}\n";
  return path;
}

void BecomeChild(const Job& job) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  alarm(kJobSeconds);
  testing::UnitTest::GetInstance()->listeners().Append(new ExitOnFailure);
  std::vector<std::string> inherited;
  for (char** entry = environ; *entry != nullptr; ++entry) inherited.emplace_back(*entry);
  for (const std::string& entry : inherited) {
    if (entry.starts_with("HCCLX_DEVICE=")) continue;
    if (entry.starts_with("HCCL") || entry.starts_with("ASCEND_RT_")) {
      unsetenv(entry.substr(0, entry.find('=')).c_str());
    }
  }
  std::map<std::string, std::string> environment = job.environment;
  environment.insert({{"HCCL_SOCKET_IFNAME", "lo"},
                      {"HCCL_EXEC_TIMEOUT", kSlow ? "120" : "30"},
                      {"HCCLX_DEVICE_COUNT", std::to_string(std::max(job.size, 8U))}});
  for (const auto& [name, value] : environment) setenv(name.c_str(), value.c_str(), 1);
}

void RunRank(const Job& job, Rank rank, const std::function<void(Rank&)>& body) {
  SCOPED_TRACE("rank " + std::to_string(rank.id));
  const auto device = static_cast<int32_t>(rank.id);
  EXPECT_OK(aclrtSetDevice(device));
  EXPECT_OK(aclrtCreateStream(&rank.stream));
  if (job.connects && job.servers > 1) {
    EXPECT_OK(HcclCommInitClusterInfo(rank.table.c_str(), rank.id, &rank.comm));
  } else if (job.connects) {
    const HcclRootInfo info = rank.ShareRootInfo();
    EXPECT_OK(HcclCommInitRootInfo(rank.size, &info, rank.id, &rank.comm));
  }
  body(rank);
  EXPECT_OK(HcclCommDestroy(rank.comm));
  EXPECT_OK(aclrtDestroyStream(rank.stream));
  EXPECT_OK(aclrtResetDevice(device));
}

void AwaitAll(std::set<pid_t> children, const Job& job) {
  for (bool failed = false; !children.empty();) {
    int status = 0;
    ASSERT_EQ(children.erase(wait(&status)), 1);
    if (status == 0 || std::exchange(failed, true)) continue;
    for (const pid_t child : children) kill(child, SIGKILL);
    ADD_FAILURE() << "a job of " << job.size
                  << (job.ranks == Ranks::kThreads ? " threads" : " processes") << " on "
                  << job.servers << " servers with " << testing::PrintToString(job.environment)
                  << " ended: " << (WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "failure");
  }
}

std::vector<uint64_t> Exchange(const Rank& rank, uint64_t value) {
  rank.shared_state->values.at(rank.id) = value;
  rank.Barrier();
  std::vector<uint64_t> values(&rank.shared_state->values[0],
                               &rank.shared_state->values[0] + rank.size);
  rank.Barrier();
  return values;
}

}  // namespace

std::string RecentError() {
  const char* text = aclGetRecentErrMsg();
  return text == nullptr ? "" : text;
}

std::string TransportsUsed(HcclComm comm) {
  std::string used;
  for (const char* transport : {"dma", "tcp", "ucx"}) {
    uint64_t bytes = 0;
    EXPECT_OK(HcclxCommGetBytesSent(comm, transport, &bytes));
    if (bytes > 0) used.append(used.empty() ? "" : "+").append(transport);
  }
  return used;
}

testing::AssertionResult Refused(int result, int expected, const std::string& cause) {
  const std::string text = RecentError();
  if (result == expected && !text.empty() && text.find(cause) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "got " << result << " with \"" << text << "\"";
}

void Rank::Barrier() const { pthread_barrier_wait(&shared_state->barrier); }

HcclRootInfo Rank::ShareRootInfo() const {
  // Any rank may make it.
  if (id + 1 == size) {
    EXPECT_OK(HcclGetRootInfo(&shared_state->root_info));
  }
  Barrier();
  const HcclRootInfo info = shared_state->root_info;
  Barrier();
  return info;
}

bool Rank::AllAgree(uint64_t value) const {
  return std::ranges::count(Exchange(*this, value), value) == size;
}

uint64_t Rank::Total(uint64_t value) const {
  const std::vector<uint64_t> values = Exchange(*this, value);
  return std::reduce(values.begin(), values.end());
}

void Rank::Synchronize() const { EXPECT_OK(aclrtSynchronizeStream(stream)); }

void RunJob(const Job& job, const std::function<void(Rank&)>& body) {
  if (testing::Test::HasFailure()) return;
  void* shared =
      mmap(nullptr, sizeof(SharedState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(shared, MAP_FAILED);
  auto* shared_state = static_cast<SharedState*>(shared);
  pthread_barrierattr_t attributes;
  pthread_barrierattr_init(&attributes);
  pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared_state->barrier, &attributes, job.size);
  const std::string table = WriteTable(job);

  std::fflush(nullptr);
  std::set<pid_t> children;
  const uint32_t per_process = job.ranks == Ranks::kThreads ? job.size : 1;
  for (uint32_t first = 0; first < job.size; first += per_process) {
    if (const pid_t child = fork(); child != 0) {
      ASSERT_GT(child, 0);
      children.insert(child);
      continue;
    }
    BecomeChild(job);
    std::vector<std::thread> threads;
    threads.reserve(per_process);
    for (uint32_t id = first; id < first + per_process; ++id) {
      threads.emplace_back([&, id] { RunRank(job, {id, job.size, table, shared_state}, body); });
    }
    for (std::thread& thread : threads) thread.join();
    std::exit(0);  // Not _exit: the sanitizers report on the way out.
  }
  AwaitAll(children, job);
  std::remove(table.c_str());
  munmap(shared, sizeof(SharedState));
}

}  // namespace hcclx::test
