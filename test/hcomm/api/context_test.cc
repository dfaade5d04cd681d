// aclInit, devices, each thread's binding, and the context manager.
#include <atomic>
#include <fstream>
#include <latch>
#include <vector>

#include "hccl/hcclx_context.h"
#include "test/hcomm/api/fresh_runtime.h"

namespace hcclx::test {
namespace {

constexpr int kUnbound = ACL_ERROR_RT_CONTEXT_NULL;
static_assert(kUnbound == 107002);

// This thread's device, or else the error code.
int Device() {
  int32_t device = -1;
  const aclError result = aclrtGetDevice(&device);
  return result == ACL_SUCCESS ? device : result;
}

aclrtContext Context() {
  aclrtContext context = nullptr;
  aclrtGetCurrentContext(&context);
  return context;
}

aclError InitWith(const std::string& text) {
  const std::string path = testing::TempDir() + "acl-" + std::to_string(getpid()) + ".json";
  std::ofstream(path) << text;
  const aclError result = aclInit(path.c_str());
  std::remove(path.c_str());
  return result;
}

RUNTIME_TEST(Init, CountsReferences) {
  uint64_t left = 9;
  Ok(aclInit(nullptr));
  Gives(100002, aclInit(nullptr));
  Gives(100002, aclInit(nullptr));
  Ok(aclFinalizeReference(&left));
  EXPECT_EQ(left, 2U);
  Ok(aclFinalize());
  Gives(100037, aclFinalize());
  Gives(100037, aclFinalizeReference(nullptr));
  Ok(aclInit(""));
}

RUNTIME_TEST(Init, RefusesBadFilesAndCountsNothing) {
  Gives(100003, aclInit("/nonexistent/acl.json"), "/nonexistent/acl.json");
  Gives(100006, InitWith("{\"dump\": "));
  Gives(100000, InitWith(R"({"defaultDevice": {"default_device": "x"}})"), "default_device");
  Gives(107001, InitWith(R"({"defaultDevice": {"default_device": 8}})"), "no device 8");
  Ok(InitWith("{}"));
}

RUNTIME_TEST(Init, DefaultDeviceServesUnboundThreads) {
  Ok(InitWith("\xEF\xBB\xBF{\"defaultDevice\":\r\n{\"default_device\": \"3\"}}\r\n"));
  EXPECT_EQ(Device(), 3);
  Gives(507007, aclrtResetDevice(3));  // Asking did not set it.
  Ok(aclrtDestroyStream(NewStream()));
  Ok(aclrtResetDevice(3));
  Ok(aclFinalize());
  EXPECT_EQ(Device(), kUnbound);
}

RUNTIME_TEST(Init, ErrorTextIsPerThreadUnlessShared) {
  OnNewThread([] { aclrtSetDevice(99); });
  EXPECT_EQ(aclGetRecentErrMsg(), nullptr);
  Ok(InitWith(R"({"err_msg_mode": 1})"));
  OnNewThread([] { aclrtSetDevice(99); });
  EXPECT_NE(aclGetRecentErrMsg(), nullptr);
  EXPECT_EQ(aclGetRecentErrMsg(), nullptr);
}

RUNTIME_TEST(Devices, VisibleListIsReadUpToItsFirstBadItem) {
  uint32_t count = 0;
  const std::pair<const char*, uint32_t> lists[] = {{"", 8},        {"1, 2,", 2}, {"'0-3, 6'\r", 5},
                                                    {"0,3,8,9", 2}, {"2,x,3", 1}, {"4,5,7", 3}};
  for (const char* list : {"3,1", "2,2", "8", "-1"}) {
    setenv("ASCEND_RT_VISIBLE_DEVICES", list, 1);
    Gives(207004, aclrtGetDeviceCount(&count), list);
  }
  for (const auto& [list, expected] : lists) {
    setenv("ASCEND_RT_VISIBLE_DEVICES", list, 1);
    Ok(aclrtGetDeviceCount(&count));
    EXPECT_EQ(count, expected) << list;
  }
  Ok(aclrtSetDevice(2));
  Gives(107001, aclrtSetDevice(3), "0 to 2");
  Gives(107001, aclrtSetDevice(-1));
  EXPECT_EQ(Device(), 2);
}

RUNTIME_TEST(Devices, DescribeThemselves) {
  EXPECT_STREQ(aclrtGetSocName(), OnGpus() ? "hcclx-cuda" : "hcclx-host");
  for (const char* name : {"Ascend950", "Ascend910_9391", "Ascend910B4-1"}) {
    setenv("HCCLX_EMULATE", name, 1);
    EXPECT_STREQ(aclrtGetSocName(), name);
  }
  setenv("HCCLX_EMULATE", "910b3", 1);
  EXPECT_STREQ(aclrtGetSocName(), "Ascend910B3");
  aclrtRunMode mode = ACL_DEVICE;
  Ok(aclrtGetRunMode(&mode));
  EXPECT_EQ(mode, ACL_HOST);
  Ok(aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_INFNAN));
  Gives(207000, aclrtSetDeviceSatMode(ACL_RT_OVERFLOW_MODE_SATURATION));
}

RUNTIME_TEST(Binding, NewThreadsInheritNothing) {
  Ok(aclrtSetDevice(1));
  aclrtStream stream = NewStream();
  aclrtEvent event = nullptr;
  void* memory = nullptr;
  Ok(aclrtCreateEvent(&event));
  Ok(aclrtMallocHost(&memory, 8));
  OnNewThread([&] {
    void* made = nullptr;
    aclrtStreamStatus status{};
    EXPECT_EQ(Device(), kUnbound);
    Gives(kUnbound, aclrtGetCurrentContext(&made), "aclrtSetDevice");
    Gives(kUnbound, aclrtCreateStream(&made));
    Gives(kUnbound, aclrtCreateEvent(&made));
    Gives(kUnbound, aclrtMalloc(&made, 8, ACL_MEM_MALLOC_HUGE_FIRST));
    Gives(kUnbound, aclrtMallocHost(&made, 8));
    Gives(kUnbound, aclrtMemset(memory, 8, 0, 8));
    Gives(kUnbound, aclrtMemcpy(memory, 8, "eight by", 8, ACL_MEMCPY_DEFAULT));
    Gives(kUnbound, aclrtSynchronizeStream(stream));
    Gives(kUnbound, aclrtStreamQuery(stream, &status));
    Gives(kUnbound, aclrtRecordEvent(event, stream));
    Gives(kUnbound, aclrtDestroyStream(stream));
    Ok(aclrtSynchronizeEvent(event));
    Ok(aclrtDestroyEvent(event));
    Ok(aclrtFreeHost(memory));
  });
}

RUNTIME_TEST(Binding, EverySetCountsAndTheLastResetTearsDown) {
  Ok(aclrtSetDevice(0));
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  aclrtContext context = Context();
  OnNewThread([&] {
    Ok(aclrtSetDevice(0));
    EXPECT_EQ(Context(), context);
    Ok(aclrtResetDevice(0));
    EXPECT_EQ(Device(), 0);
  });
  Ok(aclrtResetDevice(0));
  Ok(aclrtSynchronizeStream(stream));
  OnNewThread([] { Ok(aclrtResetDevice(0)); });
  EXPECT_EQ(Device(), kUnbound);
  Gives(507007, aclrtResetDevice(0));
  Gives(107001, aclrtResetDevice(8));
  Gives(107000, aclrtSetCurrentContext(context));
  Ok(aclrtSetDevice(0));
  Gives(107000, aclrtSynchronizeStream(stream), "destroyed");
}

RUNTIME_TEST(Binding, LastResetUnbindsFromAnyDefaultContextButNoExplicitOne) {
  Ok(aclrtSetDevice(0));
  Ok(aclrtSetDevice(1));
  Ok(aclrtResetDevice(0));
  EXPECT_EQ(Device(), kUnbound);
  aclrtContext own = nullptr;
  Ok(aclrtCreateContext(&own, 1));
  Ok(aclrtResetDevice(1));
  EXPECT_EQ(Context(), own);
}

RUNTIME_TEST(Binding, ForcedResetIgnoresTheCountAndStalledWork) {
  Ok(aclrtSetDevice(2));
  Ok(aclrtSetDevice(2));
  const Gate never(NewStream());
  Ok(aclrtResetDeviceForce(2));
  EXPECT_EQ(Device(), kUnbound);
  Gives(507007, aclrtResetDevice(2));
  Gives(507007, aclrtResetDeviceForce(2));
}

RUNTIME_TEST(Binding, ExplicitContextsAreSharedAndOwnTheirStreams) {
  Ok(aclrtSetDevice(0));
  aclrtContext standard = Context();
  aclrtStream foreign = NewStream();
  aclrtContext own = nullptr;
  Gives(107001, aclrtCreateContext(&own, 8));
  Ok(aclrtCreateContext(&own, 5));
  EXPECT_EQ(Device(), 5);
  Gives(507007, aclrtResetDevice(5));

  aclrtEvent event = nullptr;
  aclrtStreamStatus status{};
  Ok(aclrtCreateEvent(&event));
  Gives(107003, aclrtRecordEvent(event, foreign));
  Gives(107003, aclrtDestroyStream(foreign));
  Ok(aclrtSynchronizeStream(foreign));
  Ok(aclrtStreamQuery(foreign, &status));

  Gives(100000, aclrtSetCurrentContext(nullptr));
  Gives(107002, aclrtDestroyContext(standard));
  OnNewThread([&] {
    Ok(aclrtSetCurrentContext(own));
    EXPECT_EQ(Device(), 5);
    Ok(aclrtDestroyContext(own));
    EXPECT_EQ(Device(), kUnbound);
  });
  EXPECT_EQ(Device(), kUnbound);
  Gives(107002, aclrtDestroyContext(own));
  Gives(107000, aclrtSetCurrentContext(own));
  Ok(aclrtSetCurrentContext(standard));
  EXPECT_EQ(Device(), 0);
}

// Owns a stream, which only a thread bound to the stream's context can destroy.
struct Plugin {
  Plugin() { Ok(HcclxContextManagerCreate(&manager)); }

  HcclResult Initialize() { return HcclxContextManagerInitialize(manager, Acquire, Release, this); }
  HcclResult Finalize() const { return HcclxContextManagerFinalize(manager); }

  static HcclResult Acquire(void* argument) {
    auto& self = *static_cast<Plugin*>(argument);
    if (self.broken) return aclrtSetDevice(77) == ACL_SUCCESS ? HCCL_SUCCESS : HCCL_E_UNAVAIL;
    EXPECT_EQ(self.acquired++, self.released);
    self.stream = NewStream();
    self.context = Context();
    return HCCL_SUCCESS;
  }

  static HcclResult Release(void* argument) {
    auto& self = *static_cast<Plugin*>(argument);
    EXPECT_EQ(self.acquired, ++self.released);
    EXPECT_EQ(Context(), self.context);
    self.released_on = Device();
    return aclrtDestroyStream(self.stream) == ACL_SUCCESS ? HCCL_SUCCESS : HCCL_E_RUNTIME;
  }

  HcclxContextManager manager = nullptr;
  aclrtStream stream = nullptr;
  aclrtContext context = nullptr;
  bool broken = false;
  int acquired = 0;
  int released = 0;
  int released_on = -1;
};

RUNTIME_TEST(ContextManager, CountsOnOneThread) {
  Plugin plugin;
  Ok(aclrtSetDevice(3));
  Ok(plugin.Initialize());
  Ok(plugin.Initialize());
  Ok(plugin.Finalize());
  EXPECT_EQ(plugin.released, 0);
  Ok(plugin.Finalize());
  Ok(plugin.Finalize());
  EXPECT_EQ(plugin.released, 1);
  EXPECT_EQ(Device(), 3);
  Ok(aclrtResetDevice(3));
  EXPECT_EQ(Device(), kUnbound);  // The manager left the device's count as it was.
}

RUNTIME_TEST(ContextManager, FinalizesOnAThreadWithNoDevice) {
  Plugin plugin;
  Ok(aclrtSetDevice(3));
  Ok(plugin.Initialize());
  OnNewThread([&] {
    EXPECT_EQ(Device(), kUnbound);
    Ok(plugin.Finalize());
    EXPECT_EQ(Device(), kUnbound);
  });
  EXPECT_EQ(plugin.released_on, 3);
  EXPECT_EQ(Device(), 3);
}

RUNTIME_TEST(ContextManager, FinalizesOnAnotherDeviceAfterTheFirstThreadHasExited) {
  Plugin plugin;
  OnNewThread([&] {
    aclrtContext context = nullptr;
    Ok(aclrtCreateContext(&context, 6));
    Ok(plugin.Initialize());
  });
  aclrtContext own = nullptr;
  Ok(aclrtCreateContext(&own, 1));
  Ok(plugin.Finalize());
  EXPECT_EQ(plugin.released_on, 6);
  EXPECT_EQ(Context(), own);
}

RUNTIME_TEST(ContextManager, FinalizesAfterItsContextHasGone) {
  Plugin reset;
  Plugin destroyed;
  aclrtContext context = nullptr;
  Ok(aclrtSetDevice(2));
  Ok(reset.Initialize());
  Ok(aclrtResetDevice(2));
  Ok(aclrtCreateContext(&context, 4));
  Ok(destroyed.Initialize());
  Ok(aclrtDestroyContext(context));
  Ok(reset.Finalize());
  Ok(destroyed.Finalize());
  EXPECT_EQ(reset.released_on, 2);
  EXPECT_EQ(destroyed.released_on, 4);
  EXPECT_EQ(Device(), kUnbound);
}

RUNTIME_TEST(ContextManager, FailedInitializeRollsBack) {
  Plugin plugin;
  Gives(HCCL_E_RUNTIME, plugin.Initialize(), "no current context");
  Ok(aclrtSetDevice(0));
  plugin.broken = true;
  Gives(HCCL_E_UNAVAIL, plugin.Initialize(), "no device 77");
  plugin.broken = false;
  Ok(aclrtSetDevice(1));
  Ok(plugin.Initialize());
  Ok(plugin.Finalize());
  EXPECT_EQ(plugin.released_on, 1);
}

RUNTIME_TEST(ContextManager, DestroyReleasesWhateverTheCount) {
  Plugin plugin;
  Ok(aclrtSetDevice(0));
  Ok(plugin.Initialize());
  Ok(plugin.Initialize());
  Ok(HcclxContextManagerDestroy(plugin.manager));
  EXPECT_EQ(plugin.released, 1);
  Gives(HCCL_E_PARA, plugin.Finalize(), "destroyed");
}

RUNTIME_TEST(ContextManager, ServesManyThreadsAtOnce) {
  constexpr int kThreads = 8;
  Plugin plugin;
  std::latch start(kThreads);
  std::vector<std::thread> threads(kThreads);
  for (int index = 0; index < kThreads; ++index) {
    threads[index] = std::thread([&, device = index / 2] {
      start.arrive_and_wait();
      for (int round = 0; round < 200; ++round) {
        Ok(aclrtSetDevice(device));
        Ok(plugin.Initialize());
        if (round % 2 == 0) Ok(aclrtResetDevice(device));
        std::this_thread::yield();
        Ok(plugin.Finalize());
        if (round % 2 == 0) continue;
        EXPECT_EQ(Device(), device);
        Ok(aclrtResetDevice(device));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_GT(plugin.acquired, 0);
  EXPECT_EQ(plugin.released, plugin.acquired);
}

}  // namespace
}  // namespace hcclx::test
