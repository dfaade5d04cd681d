// A rank that the fault tests steer. It reads lines such as "allreduce count=8 times=3", and
// answers each with "CODE TIME TEXT". It checks the result of every call that reports success.
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "hccl/hcclx.h"
#include "hccl/hcclx_grow.h"

namespace {

constexpr int kWrongResult = -1;
constexpr int32_t kUntouched = -7;
constexpr size_t kGuard = 64;

struct Failure {
  int code;
  std::string text;
};

void Check(int code) {
  if (code == 0) return;
  const char* text = aclGetRecentErrMsg();
  throw Failure{code, text == nullptr ? "" : text};
}

void Require(bool condition, const char* what) {
  if (!condition) throw Failure{kWrongResult, what};
}

struct Command {
  std::string verb;
  std::map<std::string, std::string> words;

  std::string Text(const std::string& key, const std::string& fallback = "") const {
    return words.contains(key) ? words.at(key) : fallback;
  }
  int64_t Number(const std::string& key, int64_t fallback = 0) const {
    return words.contains(key) ? std::stoll(words.at(key)) : fallback;
  }
};

std::map<std::string, HcclComm> comms;

HcclComm CommOf(const Command& command) { return comms.at(command.Text("comm", "world")); }

std::string Unhex(const std::string& hex) {
  std::string bytes;
  for (size_t at = 0; at < hex.size(); at += 2) {
    bytes += static_cast<char>(std::stoi(hex.substr(at, 2), nullptr, 16));
  }
  return bytes;
}

int32_t Value(uint32_t rank, uint64_t index, int64_t round) {
  return static_cast<int32_t>((rank + 1) * (index % 251 + 1) + round);
}

// One rank's stream and buffers for a series of calls.
class Caller {
 public:
  explicit Caller(const Command& command)
      : comm_(CommOf(command)),
        count_(command.Number("count", 1000)),
        type_(static_cast<HcclDataType>(command.Number("type", HCCL_DATA_TYPE_INT32))),
        op_(static_cast<HcclReduceOp>(command.Number("op", HCCL_REDUCE_SUM))),
        root_(command.Number("root")) {
    Check(HcclGetRankId(comm_, &rank_));
    Check(HcclGetRankSize(comm_, &size_));
    Check(aclrtCreateStream(&stream_));
    const size_t bytes = (count_ * size_ + kGuard) * sizeof(int32_t);
    Check(aclrtMalloc(reinterpret_cast<void**>(&input_), bytes, ACL_MEM_MALLOC_NORMAL_ONLY));
    Check(aclrtMalloc(reinterpret_cast<void**>(&output_), bytes, ACL_MEM_MALLOC_NORMAL_ONLY));
  }
  ~Caller() {
    aclrtDestroyStream(stream_);
    aclrtFree(input_);
    aclrtFree(output_);
  }

  void Issue(const std::string& verb, int64_t round) {
    const uint64_t inputs = count_ * (verb == "alltoall" ? size_ : 1);
    for (uint64_t index = 0; index < inputs; ++index) input_[index] = Value(rank_, index, round);
    written_ = count_ * (verb == "alltoall" || verb == "allgather" ? size_ : 1);
    std::fill_n(output_ + written_, kGuard, kUntouched);
    if (verb == "broadcast") std::copy_n(input_, count_, output_);
    Check(Start(verb));
  }

  void Finish(const std::string& verb, int64_t round) {
    const aclError code = aclrtSynchronizeStream(stream_);
    Require(std::count(output_ + written_, output_ + written_ + kGuard, kUntouched) == kGuard,
            "wrote past the buffer");
    Check(code);
    if (verb == "barrier" || verb == "send" || (verb == "reduce" && rank_ != root_)) return;
    if (type_ != HCCL_DATA_TYPE_INT32 || op_ != HCCL_REDUCE_SUM) return;
    for (uint64_t index = 0; index < written_; ++index) {
      Require(output_[index] == Expected(verb, index, round), "wrong result");
    }
  }

 private:
  HcclResult Start(const std::string& verb) {
    if (verb == "allreduce")
      return HcclAllReduce(input_, output_, count_, type_, op_, comm_, stream_);
    if (verb == "reduce")
      return HcclReduce(input_, output_, count_, type_, op_, root_, comm_, stream_);
    if (verb == "broadcast") return HcclBroadcast(output_, count_, type_, root_, comm_, stream_);
    if (verb == "allgather") return HcclAllGather(input_, output_, count_, type_, comm_, stream_);
    if (verb == "send") return HcclSend(input_, count_, type_, root_, comm_, stream_);
    if (verb == "recv") return HcclRecv(output_, count_, type_, root_, comm_, stream_);
    if (verb == "barrier") return HcclBarrier(comm_, stream_);
    Require(verb == "alltoall", "unknown command");
    return HcclAlltoAll(input_, count_, type_, output_, count_, type_, comm_, stream_);
  }

  int32_t Expected(const std::string& verb, uint64_t index, int64_t round) const {
    if (verb == "broadcast" || verb == "recv") return Value(root_, index, round);
    if (verb == "allgather") return Value(index / count_, index % count_, round);
    if (verb == "alltoall") return Value(index / count_, rank_ * count_ + index % count_, round);
    int32_t sum = 0;
    for (uint32_t rank = 0; rank < size_; ++rank) sum += Value(rank, index, round);
    return sum;
  }

  const HcclComm comm_;
  const uint64_t count_;
  const HcclDataType type_;
  const HcclReduceOp op_;
  const uint32_t root_;  // Or a message's peer.
  uint32_t rank_ = 0;
  uint32_t size_ = 0;
  aclrtStream stream_ = nullptr;
  int32_t* input_ = nullptr;
  int32_t* output_ = nullptr;
  uint64_t written_ = 0;
};

void Repeat(const Command& command) {
  const std::vector<std::string> mix = {"allreduce", "broadcast", "allgather",
                                        "reduce",    "alltoall",  "barrier"};
  std::mt19937 random(command.Number("seed"));
  Caller caller(command);
  for (int64_t round = 0; round < command.Number("times", 1); ++round) {
    const std::string verb = command.verb == "mix" ? mix[random() % mix.size()] : command.verb;
    caller.Issue(verb, round);
    caller.Finish(verb, round);
  }
}

// An allreduce and a barrier on two streams, waited for in either order after a random delay.
void Interleave(const Command& command) {
  std::mt19937 shared(command.Number("seed"));
  std::mt19937 own(getpid());
  Caller reducer(command);
  Caller barrier(command);
  for (int64_t round = 0; round < command.Number("times"); ++round) {
    const bool barrier_first = shared() % 2 == 0;
    if (barrier_first) barrier.Issue("barrier", round);
    if (own() % 16 == 0) usleep(own() % 100);
    reducer.Issue("allreduce", round);
    if (!barrier_first) barrier.Issue("barrier", round);
    if (own() % 2 == 0) barrier.Finish("barrier", round);
    reducer.Finish("allreduce", round);
    barrier.Finish("barrier", round);
  }
}

HcclRootInfo RootInfoOf(const Command& command) {
  HcclRootInfo info{};
  Unhex(command.Text("info")).copy(info.internal, sizeof(info.internal));
  return info;
}

// Answers with the rank and the size.
std::string Recover(const Command& command) {
  const bool shrinks = command.verb == "shrink";
  const HcclRootInfo info = RootInfoOf(command);
  const int32_t timeout = command.Number("ms", 20000);
  const uint32_t wanted = command.Number("size");
  HcclComm comm = nullptr;
  if (command.verb == "join") {
    Check(HcclxCommJoin(wanted, &info, command.Number("rank"), timeout, nullptr, &comm));
  } else {
    Check(shrinks ? HcclxCommShrink(CommOf(command), timeout, &comm)
                  : HcclxCommGrow(CommOf(command), wanted, &info, timeout, &comm));
  }
  comms[command.Text("as", shrinks ? "small" : "large")] = comm;
  uint32_t rank = 0;
  uint32_t size = 0;
  Check(HcclGetRankId(comm, &rank));
  Check(HcclGetRankSize(comm, &size));
  return std::to_string(rank) + "/" + std::to_string(size);
}

std::string Translate(const Command& command) {
  int32_t rank = 0;
  Check(HcclxCommTranslateRank(CommOf(command), command.Number("rank"),
                               comms.at(command.Text("to")), &rank));
  return std::to_string(rank);
}

void Create(const Command& command) {
  HcclCommConfig config;
  HcclCommConfigInit(&config);
  const std::string key = command.Text("as", "world");
  const std::string name = command.words.contains("name") ? Unhex(command.Text("name")) : key;
  std::snprintf(config.hcclCommName, sizeof(config.hcclCommName), "%s", name.c_str());
  if (command.verb == "init") {
    const HcclRootInfo info = RootInfoOf(command);
    return Check(HcclCommInitRootInfoConfig(command.Number("size"), &info, command.Number("rank"),
                                            &config, &comms[key]));
  }
  std::vector<uint32_t> ranks;
  for (const char rank : Unhex(command.Text("ranks"))) ranks.push_back(rank);
  Check(HcclCreateSubCommConfig(&comms.at("world"), ranks.size(), ranks.data(),
                                command.Number("id"), command.Number("rank"), &config,
                                &comms[key]));
}

std::string NewRootInfo() {
  HcclRootInfo info;
  Check(HcclGetRootInfo(&info));
  std::string hex;
  for (const unsigned char byte : info.internal) {
    hex += {"0123456789abcdef"[byte >> 4], "0123456789abcdef"[byte & 15]};
  }
  return hex;
}

// The child tidies up as if the communicator were its own, or else lives on until the test ends.
void Fork(const Command& command) {
  const pid_t child = fork();
  if (child == 0) {
    if (command.Number("linger") != 0) {
      for (char byte = 0; read(STDIN_FILENO, &byte, 1) > 0;) {
      }
    }
    HcclCommDestroy(CommOf(command));
    std::exit(0);
  }
  int status = 0;
  if (command.Number("linger") == 0) waitpid(child, &status, 0);
  Require(status == 0, "the child failed");
}

void InterruptOften() {
  struct sigaction action = {};
  action.sa_handler = [](int) {};
  sigaction(SIGALRM, &action, nullptr);
  const itimerval every = {{0, 1000}, {0, 1000}};
  setitimer(ITIMER_REAL, &every, nullptr);
}

std::string Perform(const Command& command) {
  const std::string& verb = command.verb;
  if (verb == "rootinfo") return NewRootInfo();
  if (verb == "shrink" || verb == "grow" || verb == "join") return Recover(command);
  if (verb == "translate") return Translate(command);
  if (verb == "init" || verb == "split") {
    Create(command);
  } else if (verb == "error") {
    HcclResult error = HCCL_SUCCESS;
    for (int64_t left = command.Number("ms"); left >= 0 && error == HCCL_SUCCESS; left -= 10) {
      Check(HcclGetCommAsyncError(CommOf(command), &error));
      if (error == HCCL_SUCCESS) usleep(10000);
    }
    Check(error);
  } else if (verb == "hostbarrier") {
    Check(HcclxHostBarrier(CommOf(command), command.Number("ms", 20000)));
  } else if (verb == "abort") {
    Check(HcclxCommAbort(CommOf(command)));
  } else if (verb == "destroy") {
    Check(HcclCommDestroy(CommOf(command)));
  } else if (verb == "limit") {
    Check(HcclxCommSetExecTimeout(CommOf(command), command.Number("ms")));
  } else if (verb == "exit") {
    std::exit(0);
  } else if (verb == "_exit") {
    _exit(0);
  } else if (verb == "fork") {
    Fork(command);
  } else if (verb == "interrupts") {
    InterruptOften();
  } else if (verb == "interleave") {
    Interleave(command);
  } else {
    Repeat(command);
  }
  return "";
}

void Answer(const Command& command) {
  Failure outcome = {};
  try {
    Check(aclrtSetDevice(0));
    outcome.text = Perform(command);
  } catch (const Failure& failure) {
    outcome = failure;
  }
  std::ranges::replace(outcome.text, '\n', ' ');
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  const std::string line =
      std::to_string(outcome.code) + " " + std::to_string(now.count()) + " " + outcome.text + "\n";
  for (size_t sent = 0; sent < line.size();) {
    sent += std::max<ssize_t>(write(STDOUT_FILENO, line.data() + sent, line.size() - sent), 0);
  }
}

}  // namespace

int main() {
  Check(aclInit(nullptr));
  std::ios::sync_with_stdio(false);  // This way, reading resumes after a signal.
  std::vector<std::thread> threads;
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    Command command;
    words >> command.verb;
    for (std::string word; words >> word;) {
      command.words[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
    }
    if (command.Number("thread") != 0) {
      threads.emplace_back(Answer, command);
    } else {
      Answer(command);
    }
  }
  for (std::thread& thread : threads) thread.join();
}
