// Runs random jobs with random faults against a scalar reference. Each seed is one job.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <optional>
#include <string_view>

#include "test/mixer/job.h"

namespace hcclx::test::mixer {
namespace {

constexpr char kUsage[] = R"(usage: mixer [OPTION...]
  --first SEED  The first seed (0)
  --count N     The number of seeds (100)
  --step N      From one seed to the next (1). With 20, all have the same kind of fault
  --jobs N      Jobs at a time (4)
  --verbose     Print each seed's calls and log
)";

struct Options {
  uint64_t first = 0;
  uint64_t count = 100;
  uint64_t step = 1;
  uint64_t jobs = 4;
  bool verbose = false;
};

std::optional<Options> ParseOptions(const std::vector<std::string_view>& words) {
  Options options;
  const std::map<std::string_view, uint64_t*> numbers = {{"--first", &options.first},
                                                         {"--count", &options.count},
                                                         {"--step", &options.step},
                                                         {"--jobs", &options.jobs}};
  for (size_t at = 0; at < words.size(); ++at) {
    if (words[at] == "--verbose") {
      options.verbose = true;
      continue;
    }
    const auto number = numbers.find(words[at]);
    if (number == numbers.end() || ++at == words.size()) return std::nullopt;
    const auto [end, error] = std::from_chars(words[at].begin(), words[at].end(), *number->second);
    if (error != std::errc() || end != words[at].end()) return std::nullopt;
  }
  if (options.jobs == 0 || options.count == 0) return std::nullopt;
  return options;
}

struct Running {
  Scenario scenario;
  int log = -1;
};

// Returns its process.
pid_t Start(const Running& job) {
  std::cout.flush();
  const pid_t child = job.log < 0 ? -1 : fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setpgid(0, 0);  // Or stopped ranks would get SIGHUP if the shell that started us left.
  dup2(job.log, STDERR_FILENO);
  _exit(RunJob(job.scenario) ? 0 : 1);
}

void PrintCalls(const Scenario& scenario) {
  for (uint32_t rank = 0; rank < scenario.ranks(); ++rank) {
    for (size_t round = 0; round < scenario.programs[rank].size(); ++round) {
      for (const Call& call : scenario.programs[rank][round]) {
        std::cout << "rank " << rank << ", round " << round << ": " << Describe(call) << "\n";
      }
    }
  }
}

// Returns whether the seed passed.
bool Finish(const Running& job, int status, bool verbose, std::string_view program) {
  std::string log;
  std::getline(std::ifstream(Text("/proc/self/fd/", job.log)), log, '\0');
  close(job.log);
  // A rank that was killed has no exit status to show its sanitizer's report.
  const bool passed = status == 0 && log.find("Sanitizer") == std::string::npos &&
                      log.find("runtime error:") == std::string::npos;
  if (passed && !verbose) return true;
  const uint64_t seed = job.scenario.seed;
  std::cout << "seed " << seed << (passed ? " passed: " : " FAILED: ") << Describe(job.scenario)
            << "\n";
  if (verbose) PrintCalls(job.scenario);
  std::cout << log;
  if (!passed)
    std::cout << "rerun: " << program << " --first " << seed << " --count 1 --verbose\n\n";
  return passed;
}

int Run(const Options& options, std::string_view program) {
  struct Totals {
    uint64_t run = 0;
    std::string failed;
  };
  std::map<Fault, Totals> totals;
  std::map<pid_t, Running> running;
  uint64_t failures = 0;
  for (uint64_t started = 0; started < options.count || !running.empty();) {
    if (started < options.count && running.size() < options.jobs) {
      Running job = {MakeScenario(options.first + options.step * started++),
                     memfd_create("log", 0)};
      fcntl(job.log, F_SETFL, O_APPEND);
      const pid_t child = Start(job);
      if (child < 0) {
        std::perror("mixer: cannot start a job");
        return 2;
      }
      running.emplace(child, std::move(job));
      continue;
    }
    int status = 0;
    const auto ended = running.extract(wait(&status));
    if (!ended) continue;
    const Scenario& scenario = ended.mapped().scenario;
    ++totals[scenario.fault].run;
    if (Finish(ended.mapped(), status, options.verbose, program)) continue;
    ++failures;
    totals[scenario.fault].failed += Text(" ", scenario.seed);
  }
  for (const auto& [fault, total] : totals) {
    std::cout << NameOf(fault) << ": " << total.run << (total.failed.empty() ? "" : "; failed:")
              << total.failed << "\n";
  }
  std::cout << failures << " of " << options.count << " seeds failed\n";
  return failures == 0 ? 0 : 1;
}

}  // namespace
}  // namespace hcclx::test::mixer

int main(int argc, char** argv) {
  namespace mixer = hcclx::test::mixer;
  const auto options = mixer::ParseOptions({argv + 1, argv + argc});
  if (options) return mixer::Run(*options, argv[0]);
  std::cerr << mixer::kUsage;
  return 2;
}
