// Allocation, copies, virtual memory, running out of memory, and fork.
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <random>
#include <vector>

#include "hccl/hccl.h"
#include "test/hcomm/api/fresh_runtime.h"

namespace hcclx::test {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr int kOutOfMemory = 207001;

uint8_t* Allocate(size_t bytes) {
  void* memory = nullptr;
  Ok(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  return static_cast<uint8_t*>(memory);
}

aclError TryAllocate(size_t bytes = 8) {
  void* memory = nullptr;
  return aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST);
}

bool AllAre(const void* memory, size_t bytes, uint8_t value) {
  const std::vector<uint8_t> copy = Fetch(memory, bytes);
  return copy[0] == value && std::memcmp(copy.data(), copy.data() + 1, bytes - 1) == 0;
}

// What the kernel holds for this process's device memory.
size_t BackedBytes() {
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    struct stat facts {};
    if (std::filesystem::read_symlink(entry).string().starts_with("/memfd:hcclx-arena") &&
        stat(entry.path().c_str(), &facts) == 0) {
      return facts.st_blocks * 512;
    }
  }
  return 0;
}

RUNTIME_TEST(Memory, RefusesBadArguments) {
  Ok(aclrtSetDevice(0));
  uint8_t* memory = Allocate(64);
  const uint8_t source[64] = {};
  Gives(100000, TryAllocate(0));
  Gives(100000, aclrtMalloc(nullptr, 8, ACL_MEM_MALLOC_HUGE_FIRST));
  Gives(100000, aclrtFree(nullptr));
  Gives(100000, aclrtFreeHost(nullptr));
  Gives(107000, aclrtMemcpy(memory, 8, source, 9, ACL_MEMCPY_HOST_TO_DEVICE), "exceeds");
  Gives(107000, aclrtMemset(memory, 8, 0, 9));
  Gives(100000, aclrtMemcpy(memory, 8, nullptr, 8, ACL_MEMCPY_HOST_TO_DEVICE));
  Ok(aclrtMemcpy(memory, 8, source, 0, ACL_MEMCPY_HOST_TO_DEVICE));
  Gives(107000, aclrtFree(memory + 1));
  Ok(aclrtFree(memory));
  Gives(107000, aclrtFree(memory), "already been freed");
}

RUNTIME_TEST(Memory, RandomBlocksAreAlignedAndNeverOverlap) {
  struct Block {
    uint8_t* data = nullptr;
    size_t bytes = 0;
    uint8_t value = 0;
  };
  Ok(aclrtSetDevice(0));
  std::vector<Block> blocks(100);
  std::mt19937 random(3);
  for (int step = 0; step < 1500; ++step) {
    Block& block = blocks[random() % blocks.size()];
    if (block.data != nullptr) {
      ASSERT_TRUE(AllAre(block.data, block.bytes, block.value)) << "at step " << step;
      Ok(aclrtFree(block.data));
    }
    const size_t wanted = 1 + random() % (size_t{1} << random() % 23);
    block = {Allocate(wanted), wanted, static_cast<uint8_t>(step % 255 + 1)};
    ASSERT_EQ(reinterpret_cast<uintptr_t>(block.data) % 64, 0U);
    Ok(aclrtMemset(block.data, block.bytes, block.value, block.bytes));
  }
}

HOST_RUNTIME_TEST(Memory, IsBackedAtOnceAndGoesBackToTheKernel, "it measures the memfd") {
  Ok(aclrtSetDevice(0));
  uint8_t* memory = Allocate(80 * kMiB);
  EXPECT_GE(BackedBytes(), 80 * kMiB);
  Ok(aclrtFree(memory));
  EXPECT_LT(BackedBytes(), kMiB);
}

RUNTIME_TEST(Memory, AsyncCopyWaitsForPageableMemoryAlone) {
  constexpr size_t kBytes = 9 * kMiB + 5;
  Ok(aclrtSetDevice(0));
  uint8_t* from = Allocate(kBytes);
  uint8_t* to = Allocate(kBytes);
  Ok(aclrtMemset(to, kBytes, 1, kBytes));
  const Gate gate(nullptr);
  Ok(aclrtMemsetAsync(from, kBytes, 2, kBytes, nullptr));
  Ok(aclrtMemcpyAsync(to, kBytes, from, kBytes, ACL_MEMCPY_DEVICE_TO_DEVICE, nullptr));
  EXPECT_TRUE(AllAre(to, kBytes, 1));
  gate.Open();
  std::vector<uint8_t> pageable(kBytes);
  Ok(aclrtMemcpyAsync(pageable.data(), kBytes, to, kBytes, ACL_MEMCPY_DEVICE_TO_HOST, nullptr));
  EXPECT_TRUE(AllAre(pageable.data(), kBytes, 2));
}

RUNTIME_TEST(Memory, OnePhysicalBlockShowsAtTwoAddresses) {
  Ok(aclrtSetDevice(0));
  aclrtPhysicalMemProp properties{ACL_MEM_HANDLE_TYPE_NONE,
                                  ACL_MEM_ALLOCATION_TYPE_PINNED,
                                  ACL_HBM_MEM_HUGE,
                                  {0, ACL_MEM_LOCATION_TYPE_DEVICE},
                                  0};
  size_t unit = 0;
  Ok(aclrtMemGetAllocationGranularity(&properties, ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM, &unit));
  ASSERT_EQ(unit, 2 * kMiB);
  void* range = nullptr;
  aclrtDrvMemHandle handle = nullptr;
  Ok(aclrtReserveMemAddress(&range, 3 * unit, 0, nullptr, 1));
  Ok(aclrtMallocPhysical(&handle, unit, &properties, 0));
  uint8_t* second = static_cast<uint8_t*>(range) + 2 * unit;
  Ok(aclrtMapMem(range, unit, 0, handle, 0));
  Gives(107000, aclrtMapMem(range, unit, 0, handle, 0), "already mapped");
  Gives(107000, aclrtMapMem(second + unit, unit, 0, handle, 0), "reserved range");
  Gives(107000, aclrtMapMem(second, 2 * unit, 0, handle, 0), "size");
  Ok(aclrtMapMem(second, unit, 0, handle, 0));
  Ok(aclrtMemset(range, unit, 9, unit));
  Ok(aclrtFreePhysical(handle));
  Gives(107000, aclrtFreePhysical(handle));
  Ok(aclrtUnmapMem(range));
  EXPECT_TRUE(AllAre(second, unit, 9));
  Gives(107000, aclrtReleaseMemAddress(range), "aclrtUnmapMem");
  Ok(aclrtUnmapMem(second));
  Ok(aclrtReleaseMemAddress(range));
  Gives(107000, aclrtReleaseMemAddress(range));
}

HOST_RUNTIME_TEST(OutOfMemory, MoreThanTheHostHasIsRefusedUntouched, "it measures the memfd") {
  Ok(aclrtSetDevice(0));
  size_t available = 0;
  size_t total = 0;
  Ok(aclrtGetMemInfo(ACL_HBM_MEM_HUGE, &available, &total));
  EXPECT_GT(available, 0U);
  EXPECT_LT(available, total);
  Gives(kOutOfMemory, TryAllocate(total), "available");
  Gives(kOutOfMemory, TryAllocate(SIZE_MAX));
  EXPECT_EQ(BackedBytes(), 0U);
  Ok(TryAllocate());
}

HOST_RUNTIME_TEST(OutOfMemory, FileSizeLimitIsAnErrorAndFreeingCuresIt, "it limits the memfd") {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{16 * kMiB, before.rlim_max};
  setrlimit(RLIMIT_FSIZE, &small);
  Ok(aclrtSetDevice(0));
  uint8_t* memory = Allocate(10 * kMiB);
  Gives(kOutOfMemory, TryAllocate(11 * kMiB), "out of memory");
  Ok(aclrtFree(memory));
  std::memset(Allocate(11 * kMiB), 1, 11 * kMiB);
}

RUNTIME_TEST(InjectedOom, CountIsPerDeviceAndNeverRecovers) {
  setenv("NPU_ALLOCATOR_OOM_TRIGGER_COUNT", "2", 1);
  Ok(aclrtSetDevice(0));
  void* host = nullptr;
  Ok(aclrtMallocHost(&host, 8));
  uint8_t* memory = Allocate(8);
  Gives(kOutOfMemory, TryAllocate(), "injected by NPU_ALLOCATOR_OOM_TRIGGER_COUNT=2");
  Gives(kOutOfMemory, TryAllocate(), "injected");
  for (int task = 0; task < 3; ++task) Ok(aclrtMemsetAsync(memory, 8, 0, 8, nullptr));
  Ok(aclrtResetDevice(0));
  Ok(aclrtFree(memory));
  Ok(aclrtSetDevice(1));
  Ok(TryAllocate());
}

RUNTIME_TEST(InjectedOom, OwnVariableBeatsTheFallbackAndTeardownWorks) {
  setenv("NPU_OOM_TRIGGER_COUNT", "2", 1);
  setenv("NPU_ALLOCATOR_OOM_TRIGGER_COUNT", "0", 1);
  Ok(aclrtSetDevice(0));
  for (int call = 0; call < 3; ++call) Ok(TryAllocate());
  aclrtStream stream = NewStream();
  uint8_t* memory = Allocate(8);
  Ok(aclrtMemsetAsync(memory, 8, 1, 8, stream));
  Gives(kOutOfMemory, aclrtMemsetAsync(memory, 8, 2, 8, stream), "NPU_OOM_TRIGGER_COUNT=2");
  Ok(aclrtSynchronizeStream(stream));
  EXPECT_TRUE(AllAre(memory, 8, 1));
  Ok(aclrtDestroyStream(stream));
  Ok(aclrtResetDevice(0));
}

RUNTIME_TEST(InjectedOom, FileFiresOnceUnlessTheModeRepeats) {
  const std::string path = testing::TempDir() + "oom-" + std::to_string(getpid());
  setenv("NPU_OOM_TRIGGER_FILE", path.c_str(), 1);
  setenv("NPU_OP_OOM_TRIGGER_MODE", "always", 1);
  Ok(aclrtSetDevice(0));
  uint8_t* memory = Allocate(8);
  std::ofstream(path).close();
  Gives(kOutOfMemory, TryAllocate(), path);
  Ok(TryAllocate());
  Gives(kOutOfMemory, aclrtMemsetAsync(memory, 8, 0, 8, nullptr), "injected");
  Gives(kOutOfMemory, aclrtMemsetAsync(memory, 8, 0, 8, nullptr), "injected");
  std::remove(path.c_str());
  Ok(aclrtMemsetAsync(memory, 8, 0, 8, nullptr));
}

RUNTIME_TEST(InjectedOom, OperatorsCountPerProcessAndQueueNothing) {
  setenv("HCCL_OOM_TRIGGER_COUNT", "2", 1);
  int32_t devices[] = {0, 1};
  HcclComm comms[2] = {};
  aclrtStream streams[2] = {};
  int32_t values[] = {3, 4};
  Ok(HcclCommInitAll(1, &devices[0], &comms[0]));
  Ok(HcclCommInitAll(1, &devices[1], &comms[1]));
  int32_t results[] = {0, 0};
  for (const int32_t device : devices) {
    Ok(aclrtSetDevice(device));
    streams[device] = NewStream();
    Gives(device == 0 ? HCCL_SUCCESS : HCCL_E_OOM,
          HcclAllReduce(&values[device], &results[device], 1, HCCL_DATA_TYPE_INT32, HCCL_REDUCE_SUM,
                        comms[device], streams[device]),
          device == 0 ? "" : "injected by HCCL_OOM_TRIGGER_COUNT=2");
    Ok(aclrtSynchronizeStream(streams[device]));
  }
  EXPECT_EQ(results[0], 3);
  EXPECT_EQ(results[1], 0);
  Gives(HCCL_E_OOM, HcclBarrier(comms[1], streams[1]), "at call 3");
  for (HcclComm comm : comms) Ok(HcclCommDestroy(comm));
}

RUNTIME_TEST(InjectedOom, BadCountIsNamed) {
  setenv("HCCL_OOM_COUNT", "-1", 1);
  Gives(107000, aclrtSetDevice(0), "HCCL_OOM_COUNT is \"-1\"");
}

HOST_RUNTIME_TEST(Fork, ChildStartsAfreshAndHarmsNothing, "CUDA does not survive a fork") {
  Ok(aclrtSetDevice(0));
  aclrtStream stream = NewStream();
  uint8_t* memory = Allocate(4 * kMiB);
  Ok(aclrtMemset(memory, 4 * kMiB, 5, 4 * kMiB));
  const Gate gate(stream);
  Ok(aclrtMemsetAsync(memory, kMiB, 6, kMiB, stream));
  std::fflush(nullptr);
  // Locks that another thread holds at the fork stay locked in the child.
  std::atomic<bool> done = false;
  std::thread busy([&] {
    while (!done) aclrtSetDevice(1);
  });
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      Gives(107002, TryAllocate());
      Ok(aclrtSetDevice(0));
      Gives(107000, aclrtSynchronizeStream(stream), "this process");
      Gives(107000, aclrtFree(memory), "this process");
      std::memset(Allocate(4 * kMiB), 7, 4 * kMiB);
      Ok(aclrtResetDevice(0));
      std::fflush(nullptr);
      _exit(testing::Test::HasFailure() ? 1 : 0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  done = true;
  busy.join();
  EXPECT_TRUE(AllAre(memory, 4 * kMiB, 5));
  gate.Open();
  Ok(aclrtSynchronizeStream(stream));
  EXPECT_TRUE(AllAre(memory, kMiB, 6));
}

}  // namespace
}  // namespace hcclx::test
