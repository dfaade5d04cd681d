// What the tests of GPUs share.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <random>

#include "test/device/cuda/simulator/context.h"
#include "test/support/checked_call.h"

#define CUDA_QUOTE(name) #name
// The driver that the library has opened.
#define CUDA(name) \
  reinterpret_cast<decltype(&(name))>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), CUDA_QUOTE(name)))

#define NEEDS_SIMULATOR(why) \
  if (!Simulated()) GTEST_SKIP() << "only the simulated driver can " << (why)

namespace hcclx::test {

using enum Operator;
using enum Ranks;

inline constexpr size_t kMiB = 1 << 20;

inline bool Simulated() {
  const char* path = std::getenv("LD_LIBRARY_PATH");
  return path != nullptr && std::strstr(path, "simulated-cuda") != nullptr;
}

inline Job GpuJob(uint32_t size, Ranks ranks, std::map<std::string, std::string> environment = {}) {
  environment.insert({"HCCLX_DEVICE", "cuda"});
  return {size, ranks, std::move(environment)};
}

inline Job Alone(std::map<std::string, std::string> environment = {}) {
  Job job = GpuJob(1, kThreads, std::move(environment));
  job.connects = false;
  return job;
}

inline std::byte* Allocate(size_t bytes) {
  void* memory = nullptr;
  EXPECT_OK(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST));
  return static_cast<std::byte*>(memory);
}

inline void Write(std::byte* to, const Bytes& bytes) {
  EXPECT_OK(aclrtMemcpy(to, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE));
}

inline Bytes Read(const std::byte* from, size_t size) {
  Bytes bytes(size);
  EXPECT_OK(aclrtMemcpy(bytes.data(), size, from, size, ACL_MEMCPY_DEVICE_TO_HOST));
  return bytes;
}

inline size_t Available() {
  size_t available = 0, total = 0;
  EXPECT_OK(aclrtGetMemInfo(ACL_HBM_MEM, &available, &total));
  return available;
}

// Every bit pattern is as likely as any other, but a quarter of the elements are special values.
inline Bytes Noise(HcclDataType type, uint64_t seed, size_t count) {
  std::mt19937_64 random(seed);
  const size_t size = BytesPer(type);
  const uint64_t sign = uint64_t{1} << (8 * size - 1);
  const uint64_t special[] = {0, sign, 1, sign | 1, sign - 1, 0x7c00, 0x7f80, 0x7f800000};
  Bytes bytes(count * size);
  for (size_t at = 0; at < bytes.size(); at += size) {
    const uint64_t bits = random() % 4 == 0 ? special[random() % std::size(special)] : random();
    std::memcpy(&bytes[at], &bits, size);
  }
  return bytes;
}

// An allreduce in place, on memory of the caller's choice.
inline void SumAndVerify(std::byte* data, size_t count, const Rank& rank) {
  constexpr HcclDataType kType = HCCL_DATA_TYPE_FP32;
  std::vector<Bytes> inputs(rank.size);
  for (uint32_t id = 0; id < rank.size; ++id) {
    inputs[id] = ExactValues(kType, HCCL_REDUCE_SUM, count, id, count);
  }
  Write(data, inputs[rank.id]);
  EXPECT_OK(HcclAllReduce(data, data, count, kType, HCCL_REDUCE_SUM, rank.comm, rank.stream));
  rank.Synchronize();
  EXPECT_TRUE(Read(data, 4 * count) == Reduced(kType, HCCL_REDUCE_SUM, inputs));
}

}  // namespace hcclx::test
