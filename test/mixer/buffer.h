#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "acl/acl.h"
#include "test/support/reference.h"

namespace hcclx::test::mixer {

// Throws with the library's message, for calls that no fault can excuse.
void Require(int code);

// A call's memory, of a kind and at an offset that the seed picks, with guard bytes around it. It
// keeps a private copy of what all of that should hold.
class Buffer {
 public:
  Buffer(size_t bytes, size_t alignment, uint64_t seed, bool on_device);
  ~Buffer();
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  std::byte* data() const { return base_ + offset_; }
  std::byte* expected() { return expected_.data() + offset_; }

  // Overwrites everything, as a program that reuses the memory would.
  void Fill(uint8_t value);

  // Describes the first byte that is not as expected; empty if there is none.
  std::string FindDifference() const;

 private:
  enum class Kind : uint8_t { kMalloc, kDevice, kHost, kMapped };

  const Kind kind_;
  const size_t bytes_;
  const size_t offset_;
  Bytes expected_;
  std::byte* base_ = nullptr;
  aclrtDrvMemHandle physical_ = nullptr;
};

}  // namespace hcclx::test::mixer
