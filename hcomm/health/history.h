// A rank's latest calls, in fixed memory.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include "hcomm/types/call.h"

namespace hcclx::health {

// One thread at a time adds calls, and any thread reads. Neither waits for the other.
class History {
 public:
  static constexpr uint32_t kCapacity = 256;

  uint64_t next_sequence() const { return sequence_.load(std::memory_order_relaxed) + 1; }

  // Gives a collective its sequence number and digest.
  void Number(transport::Signature& signature, uint32_t label) {
    constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;
    uint64_t arguments = 0;  // From the root on.
    std::memcpy(&arguments,
                reinterpret_cast<const char*>(&signature) + offsetof(transport::Signature, root),
                sizeof(arguments));
    digest_ = (std::rotl(digest_, 29) ^ signature.count ^ uint64_t{label} << 40) * kOdd;
    digest_ = (std::rotl(digest_, 29) ^ arguments) * kOdd;
    signature.sequence = next_sequence();
    signature.digest = digest_ >> 40;
  }

  void Add(const Call& call) {
    const uint64_t added = added_.load(std::memory_order_relaxed);
    std::array<uint64_t, kWords> words;
    std::memcpy(words.data(), &call.signature, sizeof(transport::Signature));
    words.back() = uint64_t{call.label} << 32 | uint64_t{call.peer} << 1 | (call.receives ? 1 : 0);
    // Release: a reader that sees one of these words also sees the count that voids the old entry.
    auto& entry = entries_[added % kCapacity];
#pragma GCC unroll 4
    for (size_t word = 0; word < kWords; ++word) {
      entry[word].store(words[word], std::memory_order_release);
    }
    added_.store(added + 1, std::memory_order_release);
    if (!call.is_p2p()) {
      sequence_.store(call.signature.sequence, std::memory_order_release);
    }
  }

  void Complete(const Call& call) {
    std::atomic<uint64_t>& counter = completed_[static_cast<size_t>(call.traffic_class())];
    // Racing messages may lose a count, which only has to change.
    counter.store(
        call.is_p2p() ? counter.load(std::memory_order_relaxed) + 1 : call.signature.sequence,
        std::memory_order_relaxed);
  }

  // The sequence numbers of the latest calls.
  uint64_t issued() const { return sequence_.load(std::memory_order_acquire); }
  uint64_t completed(TrafficClass traffic_class) const {
    return completed_[static_cast<size_t>(traffic_class)].load(std::memory_order_relaxed);
  }

  // These change whenever a call ends, and whenever one is added.
  uint64_t endings() const {
    return completed(TrafficClass::kCollective) + completed(TrafficClass::kBarrier) +
           completed(TrafficClass::kP2p);
  }
  uint64_t added() const { return added_.load(std::memory_order_acquire); }

  // Oldest first.
  std::vector<Call> Read() const;

 private:
  static constexpr size_t kWords = sizeof(transport::Signature) / sizeof(uint64_t) + 1;

  uint64_t digest_ = 1;
  std::atomic<uint64_t> added_{0};
  std::atomic<uint64_t> sequence_{0};
  std::array<std::atomic<uint64_t>, 3> completed_{};
  std::array<std::array<std::atomic<uint64_t>, kWords>, kCapacity> entries_{};
};

}  // namespace hcclx::health
