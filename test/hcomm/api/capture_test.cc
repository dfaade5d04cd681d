// Stream capture and replay, without communicators.
#include <cstring>

#include "test/hcomm/api/fresh_runtime.h"

namespace hcclx::test {
namespace {

constexpr aclmdlRICaptureMode kGlobal = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
constexpr size_t kBytes = 256;

uint8_t* Pinned() {
  void* memory = nullptr;
  Ok(aclrtMallocHost(&memory, kBytes));
  return static_cast<uint8_t*>(std::memset(memory, 0, kBytes));
}

aclrtEvent FlaggedEvent(uint32_t flags = ACL_EVENT_SYNC) {
  aclrtEvent event = nullptr;
  Ok(aclrtCreateEventWithFlag(&event, flags));
  return event;
}

aclrtEvent Follow(aclrtStream later, aclrtStream earlier) {
  aclrtEvent event = FlaggedEvent();
  Ok(aclrtRecordEvent(event, earlier));
  Ok(aclrtStreamWaitEvent(later, event));
  return event;
}

aclError Copy(void* to, const void* from, aclrtStream stream) {
  return aclrtMemcpyAsync(to, kBytes, from, kBytes, ACL_MEMCPY_DEFAULT, stream);
}

aclmdlRI End(aclrtStream stream) {
  aclmdlRI model = nullptr;
  Ok(aclmdlRICaptureEnd(stream, &model));
  return model;
}

aclmdlRICaptureStatus StatusOf(aclrtStream stream) {
  aclmdlRICaptureStatus status{};
  Ok(aclmdlRICaptureGetInfo(stream, &status, nullptr));
  return status;
}

RUNTIME_TEST(Capture, ReplaysCopiesFillsAndFunctionsAcrossThreeStreams) {
  aclrtStream first = Start();
  aclrtStream second = NewStream();
  aclrtStream third = NewStream();
  uint8_t* input = Pinned();
  uint8_t* middle = Pinned();
  uint8_t* output = Pinned();
  const auto triple = [](void* data) {
    usleep(2000);  // A stream that did not wait would now copy the old bytes.
    for (size_t at = 0; at < kBytes; ++at) static_cast<uint8_t*>(data)[at] *= 3;
  };
  Ok(aclmdlRICaptureBegin(first, kGlobal));
  Ok(Copy(middle, input, first));
  Follow(second, first);
  EXPECT_EQ(StatusOf(second), ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE);
  EXPECT_EQ(StatusOf(third), ACL_MODEL_RI_CAPTURE_STATUS_NONE);
  Ok(aclrtLaunchHostFunc(second, triple, middle));
  Follow(third, second);
  Ok(Copy(output, middle, third));
  Ok(aclrtResetEvent(Follow(first, third), first));
  Ok(aclrtMemsetAsync(output, kBytes, 9, 1, first));
  aclmdlRI model = End(first);
  EXPECT_EQ(StatusOf(third), ACL_MODEL_RI_CAPTURE_STATUS_NONE);
  Ok(aclrtSynchronizeDevice());
  EXPECT_EQ(output[0], 0);

  for (size_t round = 0; round < 6; ++round) {
    aclrtStream stream = round % 2 == 0 ? second : nullptr;
    for (size_t at = 0; at < kBytes; ++at) input[at] = at + round;
    Ok(aclmdlRIExecuteAsync(model, stream));
    if (round == 5) Ok(aclmdlRIDestroy(model));
    Ok(aclrtSynchronizeStream(stream));
    for (size_t at = 0; at < kBytes; ++at) {
      ASSERT_EQ(output[at], at == 0 ? 9 : 3 * (at + round) % 256) << at;
    }
  }
  Gives(107000, aclmdlRIExecuteAsync(model, first), "destroyed");
  Ok(aclrtDestroyStream(second));
}

RUNTIME_TEST(Capture, ReplaysACallback) {
  aclrtStream stream = Start();
  int calls = 0;
  Ok(aclrtSubscribeReport(pthread_self(), stream));
  Ok(aclmdlRICaptureBegin(stream, kGlobal));
  Ok(aclrtLaunchCallback([](void* count) { ++*static_cast<int*>(count); }, &calls,
                         ACL_CALLBACK_BLOCK, stream));
  aclmdlRI model = End(stream);
  for (int round = 1; round <= 2; ++round) {
    Ok(aclmdlRIExecuteAsync(model, nullptr));
    Ok(aclrtProcessReport(60'000));
    EXPECT_EQ(calls, round);
  }
  Ok(aclrtSynchronizeStream(nullptr));
}

RUNTIME_TEST(Capture, ExternalEventsReachOutsideEachReplay) {
  aclrtStream stream = Start();
  aclrtStream outside = NewStream();
  aclrtEvent ready = FlaggedEvent(ACL_EVENT_EXTERNAL);
  aclrtEvent done = FlaggedEvent(ACL_EVENT_EXTERNAL);
  uint8_t* input = Pinned();
  uint8_t* output = Pinned();
  Ok(aclmdlRICaptureBegin(stream, kGlobal));
  Ok(aclrtStreamWaitEvent(stream, ready));
  Ok(aclrtResetEvent(ready, stream));
  Ok(Copy(output, input, stream));
  Ok(aclrtRecordEvent(done, stream));
  aclmdlRI model = End(stream);
  for (int round = 1; round <= 3; ++round) {
    Ok(aclmdlRIExecuteAsync(model, stream));
    Gives(507047, aclrtSynchronizeEventWithTimeout(done, 5));
    Ok(aclrtMemsetAsync(input, kBytes, round, kBytes, outside));
    Ok(aclrtRecordEvent(ready, outside));
    Ok(aclrtSynchronizeEvent(done));
    EXPECT_EQ(output[kBytes - 1], round);
  }
}

RUNTIME_TEST(Capture, AJoinedStreamFailsAndIsAbortedWithTheReplaysStream) {
  aclrtStream stream = Start();
  aclrtStream other = NewStream();
  aclrtEvent outside = FlaggedEvent(ACL_EVENT_EXTERNAL);
  uint8_t* data = Pinned();
  Ok(aclmdlRICaptureBegin(stream, kGlobal));
  Follow(other, stream);
  Ok(aclrtStreamWaitEvent(other, outside));
  Ok(aclrtMemsetAsync(data, kBytes, 1, 1, other));
  Follow(stream, other);
  Ok(aclrtMemsetAsync(data + 1, 1, 2, 1, stream));
  aclmdlRI model = End(stream);

  Ok(aclmdlRIExecuteAsync(model, stream));
  Ok(aclrtStreamAbort(stream));
  Gives(107023, aclrtSynchronizeStream(stream));
  Ok(aclrtSynchronizeDevice());
  aclrtStream doomed = NewStream();
  Ok(aclmdlRIExecuteAsync(model, doomed));
  Ok(aclrtDestroyStreamForce(doomed));
  Ok(aclrtSynchronizeDevice());
  EXPECT_EQ(data[0] + data[1], 0);

  Ok(aclmdlRIExecuteAsync(model, stream));
  Ok(aclrtDestroyEvent(outside));
  Gives(507006, aclrtSynchronizeStream(stream), "destroyed without being recorded");
}

RUNTIME_TEST(Capture, ACallThatCannotBeRecordedFailsIt) {
  aclrtStream stream = Start();
  aclrtStream other = NewStream();
  aclrtEvent earlier = FlaggedEvent();
  Ok(aclrtRecordEvent(earlier, other));
  uint8_t* pinned = Pinned();
  uint8_t pageable[kBytes] = {};
  aclrtStreamStatus status{};
  aclmdlRI model = nullptr;
  const std::function<void()> calls[] = {
      [&] { Gives(107027, aclrtSynchronizeStream(stream), "capturing"); },
      [&] { Gives(107027, aclrtStreamQuery(stream, &status), "capturing"); },
      [&] { Gives(107027, Copy(pinned, pageable, stream), "pageable"); },
      [&] { Gives(107024, aclrtStreamWaitEvent(stream, earlier), "not recorded in its capture"); },
      [&] {
        Follow(other, stream);
        Ok(aclrtDestroyStream(other));
      }};
  for (const auto& call : calls) {
    Ok(aclmdlRICaptureBegin(stream, kGlobal));
    call();
    EXPECT_EQ(StatusOf(stream), ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED);
    Gives(507903, aclrtMemsetAsync(pinned, kBytes, 1, 1, stream));
    Gives(507903, aclmdlRICaptureEnd(stream, &model));
    EXPECT_EQ(model, nullptr);
    Ok(aclrtSynchronizeStream(stream));
  }
}

RUNTIME_TEST(Capture, MisuseIsRefused) {
  aclrtStream stream = Start();
  aclrtStream other = NewStream();
  aclmdlRI model = nullptr;
  uint8_t* data = Pinned();
  Gives(100000, aclmdlRICaptureBegin(nullptr, kGlobal), "default stream");
  Gives(107029, aclmdlRICaptureEnd(stream, &model));
  Ok(aclmdlRICaptureBegin(stream, kGlobal));
  Gives(107027, aclmdlRICaptureBegin(stream, kGlobal), "already");
  Ok(aclmdlRICaptureGetInfo(stream, nullptr, &model));
  Gives(107000, aclmdlRIExecuteAsync(model, other), "still being captured");
  aclrtEvent event = Follow(other, stream);
  Ok(aclrtMemsetAsync(data, kBytes, 1, 1, other));
  Gives(107000, aclmdlRICaptureEnd(other, &model), "stream that began");
  Gives(107025, aclmdlRICaptureEnd(stream, &model), "does not wait for");
  Gives(107028, aclrtSynchronizeEvent(event));
  Gives(107028, aclrtStreamWaitEvent(other, event));
  Ok(aclrtRecordEvent(event, stream));
  Ok(aclrtSynchronizeEvent(event));

  Ok(aclmdlRICaptureBegin(stream, kGlobal));
  Follow(other, stream);
  Ok(aclrtDestroyStream(stream));
  Ok(aclrtSynchronizeStream(other));
  Ok(aclrtMemset(data, kBytes, 0, 1));
}

RUNTIME_TEST(Capture, AFreedBufferRefusesTheWholeReplay) {
  aclrtStream stream = Start();
  uint8_t* kept = Pinned();
  uint8_t* freed = Pinned();
  Ok(aclmdlRICaptureBegin(stream, kGlobal));
  Ok(aclrtMemsetAsync(kept, kBytes, 1, 1, stream));
  Ok(Copy(kept, freed, stream));
  aclmdlRI model = End(stream);
  Ok(aclrtFreeHost(freed));
  Gives(107000, aclmdlRIExecuteAsync(model, stream), "has been freed");
  Ok(aclrtSynchronizeStream(stream));
  EXPECT_EQ(kept[0], 0);
}

RUNTIME_TEST(Capture, TheModeSaysWhoMayCopyMeanwhile) {
  aclrtStream stream = Start();
  uint8_t* data = Pinned();
  const auto fill = [&] { return aclrtMemset(data, kBytes, 1, 1); };
  for (const aclmdlRICaptureMode mode :
       {kGlobal, ACL_MODEL_RI_CAPTURE_MODE_THREAD_LOCAL, ACL_MODEL_RI_CAPTURE_MODE_RELAXED}) {
    const bool relaxed = mode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
    Ok(aclmdlRICaptureBegin(stream, mode));
    Gives(relaxed ? 0 : 107030, fill());
    aclmdlRICaptureMode own = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
    Ok(aclmdlRICaptureThreadExchangeMode(&own));
    Ok(fill());
    Ok(aclmdlRICaptureThreadExchangeMode(&own));
    OnNewThread([&] {
      Ok(aclrtSetDevice(0));
      Gives(mode == kGlobal ? 107030 : 0, fill());
      aclmdlRI model = nullptr;
      Gives(relaxed ? 0 : 107000, aclmdlRICaptureEnd(stream, &model));
    });
    if (!relaxed) End(stream);
    Ok(fill());
  }
}

}  // namespace
}  // namespace hcclx::test
