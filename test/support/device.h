// The suites run on GPUs if they are started with HCCLX_DEVICE=cuda.
#pragma once

#include <cstdlib>
#include <string_view>

namespace hcclx::test {

inline bool OnGpus() {
  const char* device = std::getenv("HCCLX_DEVICE");
  return device != nullptr && std::string_view(device) == "cuda";
}

}  // namespace hcclx::test

#define HOST_DEVICES_ONLY(why) \
  if (::hcclx::test::OnGpus()) GTEST_SKIP() << "host devices only: " << (why)
