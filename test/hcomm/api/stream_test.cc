// Streams, events and callbacks.
#include <pthread.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <filesystem>
#include <random>
#include <vector>

#include "test/hcomm/api/fresh_runtime.h"

namespace hcclx::test {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""us;
using Counter = std::atomic<int>;

void Increment(void* counter) { ++*static_cast<Counter*>(counter); }

// Makes no call that would drive a stream.
void Await(const Counter& counter, int value) {
  while (counter < value) std::this_thread::sleep_for(100us);
}

ptrdiff_t Threads() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
}

bool Idle(aclrtStream stream) {
  aclrtStreamStatus status = ACL_STREAM_STATUS_RESERVED;
  Ok(aclrtStreamQuery(stream, &status));
  return status == ACL_STREAM_STATUS_COMPLETE;
}

bool Complete(aclrtEvent event) {
  aclrtEventRecordedStatus status{};
  Ok(aclrtQueryEventStatus(event, &status));
  return status == ACL_EVENT_RECORDED_STATUS_COMPLETE;
}

aclrtEvent NewEvent(aclError (*create)(aclrtEvent*, uint32_t), uint32_t flags) {
  aclrtEvent event = nullptr;
  Ok(create(&event, flags));
  return event;
}

RUNTIME_TEST(Stream, AdvancesWithNoFurtherCall) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  Counter ran = 0;
  int expected = 0;
  // Each pause leaves the worker in another state: busy, looking in now and then, or parked.
  for (const auto pause : {0ms, 1ms, 20ms, 150ms}) {
    for (const bool synchronize : {true, false}) {
      std::this_thread::sleep_for(pause);
      Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
      Await(ran, ++expected);
      if (synchronize) Ok(aclrtSynchronizeStream(stream));
    }
  }
  EXPECT_EQ(ran, expected);
}

RUNTIME_TEST(Stream, IdleWorkersStopWaking) {
  Ok(aclrtSetDevice(0));
  Counter ran = 0;
  for (int stream = 0; stream < 20; ++stream) Ok(aclrtLaunchHostFunc(NewStream(), Increment, &ran));
  Ok(aclrtSynchronizeDevice());
  const auto wakes = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_nvcsw;
  };
  // Workers that never parked would wake 250 times in each round.
  long woken = 1000;
  for (int round = 0; round < 100 && woken > 5; ++round) {
    const long before = wakes();
    std::this_thread::sleep_for(100ms);
    woken = wakes() - before;
  }
  EXPECT_LE(woken, 5);
}

RUNTIME_TEST(Stream, AWorkerRestsThroughALongWaitAndRunsWhatThatLeaves) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  const Gate gate(stream);
  Counter ran = 0;
  Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
  const auto wakes_of_other_threads = [] {
    rusage all{}, own{};
    getrusage(RUSAGE_SELF, &all);
    getrusage(RUSAGE_THREAD, &own);
    return all.ru_nvcsw - own.ru_nvcsw;
  };
  // A worker that kept looking in would wake 125 times in each round.
  long woken = 1000;
  for (int round = 0; round < 10 && woken > 40; ++round) {
    const long before = wakes_of_other_threads();
    Gives(507046, aclrtSynchronizeStreamWithTimeout(stream, 1000));
    woken = wakes_of_other_threads() - before;
  }
  EXPECT_LE(woken, 40);
  gate.Open();
  Await(ran, 1);
}

RUNTIME_TEST(Stream, ParkedStreamAcceptsWorkAndTimesOut) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  aclrtEvent end = NewEvent(aclrtCreateEventExWithFlag, 0);
  const Gate gate(stream);
  Counter ran = 0;
  for (int task = 0; task < 1000; ++task) Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
  Ok(aclrtRecordEvent(end, stream));
  Gives(507046, aclrtSynchronizeStreamWithTimeout(stream, 10));
  Gives(507046, aclrtSynchronizeDeviceWithTimeout(10));
  Gives(507047, aclrtSynchronizeEventWithTimeout(end, 10));
  Gives(107000, aclrtSynchronizeStreamWithTimeout(stream, 0));
  Gives(107000, aclrtSynchronizeStreamWithTimeout(stream, -2));
  EXPECT_FALSE(Idle(stream));
  EXPECT_FALSE(Complete(end));
  EXPECT_EQ(ran, 0);
  gate.Open();
  Ok(aclrtSynchronizeStreamWithTimeout(stream, -1));
  EXPECT_EQ(ran, 1000);
  EXPECT_TRUE(Idle(stream));
  EXPECT_TRUE(Complete(end));
}

RUNTIME_TEST(Stream, DestroyAndResetWaitButForceDoesNot) {
  const auto slow = [](void* counter) {
    std::this_thread::sleep_for(20ms);
    Increment(counter);
  };
  Ok(aclrtSetDevice(0));
  Counter ran = 0;
  aclrtStream stream = NewStream();
  Ok(aclrtLaunchHostFunc(stream, slow, &ran));
  Ok(aclrtDestroyStream(stream));
  EXPECT_EQ(ran, 1);
  Gives(107000, aclrtDestroyStream(stream));
  Gives(100000, aclrtDestroyStream(nullptr));

  stream = NewStream();
  aclrtEvent dropped = NewEvent(aclrtCreateEventExWithFlag, 0);
  const Gate never(stream);
  Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
  Ok(aclrtRecordEvent(dropped, stream));
  Ok(aclrtDestroyStreamForce(stream));
  Gives(507004, aclrtSynchronizeEvent(dropped), "dropped");

  Ok(aclrtLaunchHostFunc(nullptr, slow, &ran));
  Ok(aclrtResetDevice(0));
  EXPECT_EQ(ran, 2);
}

RUNTIME_TEST(Stream, ManyIdleOnesKeepFewThreads) {
  Ok(aclrtSetDevice(0));
  std::vector<aclrtStream> streams(100);
  std::ranges::generate(streams, [] { return NewStream(); });
  Counter ran = 0;
  for (int round = 1; round <= 3; ++round) {
    for (aclrtStream stream : streams) Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
    Await(ran, round * 100);
    for (int tries = 0; tries < 2000 && Threads() > 20; ++tries) std::this_thread::sleep_for(10ms);
    EXPECT_LE(Threads(), 20);
  }
}

RUNTIME_TEST(Stream, DestroyLeavesNoThread) {
  Ok(aclrtSetDevice(0));
  Counter ran = 0;
  for (int round = 0; round < 50; ++round) {
    aclrtStream stream = NewStream();
    Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
    Ok(aclrtDestroyStream(stream));
  }
  EXPECT_LT(Threads(), 10);  // A joined thread stays listed for a moment.
}

RUNTIME_TEST(Stream, FailureSurfacesOnceAndLaterTasksRun) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  Counter ran = 0;
  const Gate gate(stream);
  Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
  gate.Break();
  Gives(507006, aclrtSynchronizeStream(stream), "destroyed without being recorded");
  EXPECT_EQ(ran, 1);
  Ok(aclrtSynchronizeStream(stream));
}

RUNTIME_TEST(Stream, StopModeCoversItsContextAlone) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  aclrtStream sibling = NewStream();
  Gives(107000, aclrtSetStreamFailureMode(stream, 2));
  Ok(aclrtSetStreamFailureMode(stream, ACL_STOP_ON_FAILURE));
  Gives(107000, aclrtSetStreamFailureMode(stream, ACL_CONTINUE_ON_FAILURE));
  Counter ran = 0;
  const Gate gate(stream);
  Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
  gate.Break();
  Gives(507006, aclrtSynchronizeStream(stream));
  Gives(507006, aclrtLaunchHostFunc(stream, Increment, &ran));
  Gives(507006, aclrtLaunchHostFunc(sibling, Increment, &ran));
  EXPECT_EQ(ran, 0);
  Ok(aclrtDestroyStream(stream));
  Ok(aclrtSetDevice(1));
  Ok(aclrtLaunchHostFunc(nullptr, Increment, &ran));
  Ok(aclrtSynchronizeStream(nullptr));
  EXPECT_EQ(ran, 1);
}

RUNTIME_TEST(Stream, ThreadsShareOneAndKeepTheirOwnOrder) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  const auto feed = [&](int seed) {
    Ok(aclrtSetDevice(0));
    void* memory = nullptr;
    Ok(aclrtMallocHost(&memory, 2));
    auto* bytes = static_cast<uint8_t*>(memory);
    for (int round = 0; round < 500; ++round) {
      Ok(aclrtMemsetAsync(bytes, 1, seed + round, 1, stream));
      Ok(aclrtMemcpyAsync(bytes + 1, 1, bytes, 1, ACL_MEMCPY_DEFAULT, stream));
      if (round % 7 != 0) continue;
      Ok(aclrtSynchronizeStream(stream));
      EXPECT_EQ(bytes[1], static_cast<uint8_t>(seed + round));
    }
  };
  std::thread threads[] = {std::thread(feed, 1), std::thread(feed, 50), std::thread(feed, 99)};
  for (std::thread& thread : threads) thread.join();
  Ok(aclrtSynchronizeStream(stream));
}

RUNTIME_TEST(Event, KindsDifferBeforeTheFirstRecord) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  aclrtEvent plain = nullptr;
  Ok(aclrtCreateEvent(&plain));
  Gives(107000, aclrtStreamWaitEvent(stream, plain), "must be recorded");
  Ok(aclrtResetEvent(plain, stream));

  aclrtEvent ex = NewEvent(aclrtCreateEventExWithFlag, ACL_EVENT_SYNC);
  Ok(aclrtStreamWaitEvent(stream, ex));
  EXPECT_TRUE(Idle(stream));
  EXPECT_TRUE(Complete(ex));
  Gives(107000, aclrtResetEvent(ex, stream));

  aclrtEvent timer = NewEvent(aclrtCreateEventWithFlag, ACL_EVENT_TIME_LINE);
  Gives(107000, aclrtStreamWaitEvent(stream, timer), "ACL_EVENT_SYNC");
  Gives(207000, aclrtCreateEventWithFlag(&timer, ACL_EVENT_IPC));
}

// As the vendor's benchmark does when it measures device time alone.
RUNTIME_TEST(Event, WaitAndResetParkAStreamAgainAndAgain) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  aclrtStream other = NewStream();
  aclrtEvent event = NewEvent(aclrtCreateEventWithFlag, ACL_EVENT_SYNC);
  Counter ran = 0;
  for (int round = 0; round < 3; ++round) {
    Ok(aclrtStreamWaitEvent(stream, event));
    Ok(aclrtResetEvent(event, stream));
    Ok(aclrtLaunchHostFunc(stream, Increment, &ran));
    Gives(507046, aclrtSynchronizeStreamWithTimeout(stream, 5));
    EXPECT_EQ(ran, round);
    Ok(aclrtRecordEvent(event, other));
    Ok(aclrtSynchronizeStream(stream));
    EXPECT_FALSE(Complete(event));
  }
}

RUNTIME_TEST(Event, WaitUsesTheRecordOfItsTimeEvenOnceDestroyed) {
  Ok(aclrtSetDevice(0));
  aclrtStream source = NewStream();
  aclrtStream waiter = NewStream();
  aclrtEvent event = NewEvent(aclrtCreateEventExWithFlag, ACL_EVENT_SYNC);
  const Gate gate(source);
  Ok(aclrtRecordEvent(event, source));
  Ok(aclrtStreamWaitEvent(waiter, event));
  Ok(aclrtRecordEvent(event, nullptr));
  Ok(aclrtSynchronizeEvent(event));
  Ok(aclrtDestroyEvent(event));
  Gives(107000, aclrtSynchronizeEvent(event));
  Gives(507046, aclrtSynchronizeStreamWithTimeout(waiter, 5));
  gate.Open();
  Ok(aclrtSynchronizeStream(waiter));
}

RUNTIME_TEST(Event, TimesTheWorkBetweenTwoRecords) {
  Ok(aclrtSetDevice(0));
  aclrtEvent first = nullptr;
  aclrtEvent last = NewEvent(aclrtCreateEventWithFlag, ACL_EVENT_TIME_LINE);
  Ok(aclrtCreateEvent(&first));
  float ms = 0;
  const auto before = std::chrono::steady_clock::now();
  Ok(aclrtRecordEvent(first, nullptr));
  Gives(507000, aclrtEventElapsedTime(&ms, first, last));
  const Gate gate(nullptr);
  Ok(aclrtRecordEvent(last, nullptr));
  Gives(107006, aclrtEventElapsedTime(&ms, first, last));
  Ok(aclrtSynchronizeEvent(first));
  std::this_thread::sleep_for(30ms);
  gate.Open();
  Ok(aclrtSynchronizeEvent(last));
  const std::chrono::duration<float, std::milli> outer = std::chrono::steady_clock::now() - before;
  Ok(aclrtEventElapsedTime(&ms, first, last));
  EXPECT_GE(ms, 30);
  EXPECT_LE(ms, outer.count());
  Gives(107007, aclrtEventElapsedTime(&ms, last, first));
}

// Each step runs on a random stream after an event of the step before, so the streams together must
// act like one.
RUNTIME_TEST(Event, ChainsAcrossStreamsMatchASerialRun) {
  constexpr size_t kBytes = 256;
  Ok(aclrtSetDevice(0));
  aclrtStream streams[] = {nullptr, NewStream(), NewStream(), NewStream()};
  aclrtEvent event = NewEvent(aclrtCreateEventExWithFlag, ACL_EVENT_SYNC);
  void* memory = nullptr;
  Ok(aclrtMalloc(&memory, kBytes, ACL_MEM_MALLOC_HUGE_FIRST));
  Ok(aclrtMemset(memory, kBytes, 0, kBytes));
  auto* actual = static_cast<uint8_t*>(memory);
  std::vector<uint8_t> expected(kBytes);
  std::mt19937 random(7);
  for (int step = 0; step < 3000; ++step) {
    aclrtStream stream = streams[random() % 4];
    const size_t count = 1 + random() % 32;
    const size_t to = random() % (kBytes - count);
    const size_t from = random() % (kBytes - count);
    Ok(aclrtStreamWaitEvent(stream, event));
    if (random() % 3 == 0) {
      Ok(aclrtMemsetAsync(actual + to, count, step, count, stream));
      std::memset(&expected[to], step, count);
    } else {
      Ok(aclrtMemcpyAsync(actual + to, count, actual + from, count, ACL_MEMCPY_DEFAULT, stream));
      std::memmove(&expected[to], &expected[from], count);
    }
    Ok(aclrtRecordEvent(event, stream));
    if (step % 100 != 99) continue;
    Ok(aclrtSynchronizeEvent(event));
    ASSERT_EQ(Fetch(actual, kBytes), expected) << "at step " << step;
  }
}

RUNTIME_TEST(Callback, HostFunctionsNeverRunOnTheWaitingThread) {
  Ok(aclrtSetDevice(0));
  pthread_t ran_on = pthread_self();
  const auto note = [](void* thread) { *static_cast<pthread_t*>(thread) = pthread_self(); };
  Ok(aclrtLaunchHostFunc(nullptr, note, &ran_on));
  Ok(aclrtSynchronizeStream(nullptr));
  EXPECT_NE(ran_on, pthread_self());
}

RUNTIME_TEST(Callback, RunsOnTheSubscribedThreadAndMayHoldTheStream) {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  const uint64_t self = pthread_self();
  Counter ran = 0;
  Gives(107015, aclrtLaunchCallback(Increment, &ran, ACL_CALLBACK_BLOCK, stream));
  Gives(107012, aclrtProcessReport(1));
  Ok(aclrtSubscribeReport(self, stream));
  Gives(107011, aclrtSubscribeReport(self + 1, stream));
  Gives(100000, aclrtProcessReport(0));
  Gives(507012, aclrtProcessReport(1));

  Ok(aclrtLaunchCallback(Increment, &ran, ACL_CALLBACK_NO_BLOCK, stream));
  Ok(aclrtSynchronizeStream(stream));
  Ok(aclrtLaunchCallback(Increment, &ran, ACL_CALLBACK_BLOCK, stream));
  Gives(507046, aclrtSynchronizeStreamWithTimeout(stream, 5));
  EXPECT_EQ(ran, 0);
  Ok(aclrtProcessReport(-1));
  Ok(aclrtProcessReport(-1));
  EXPECT_EQ(ran, 2);
  Ok(aclrtSynchronizeStream(stream));

  Ok(aclrtSetDevice(1));
  Gives(107012, aclrtSubscribeReport(self, nullptr), "device 0");
  std::thread leaver([&] {
    Ok(aclrtSetDevice(0));
    Ok(aclrtUnSubscribeReport(self, stream));
  });
  Gives(107012, aclrtProcessReport(-1));
  leaver.join();
}

}  // namespace
}  // namespace hcclx::test
