#pragma once

#include <sys/random.h>

#include <cstdint>
#include <string_view>
#include <system_error>

namespace hcclx::inline base {

// FNV-1a: unlike absl::Hash and std::hash, the same in every process and build.
inline uint64_t StableHash(std::string_view bytes, uint64_t hash = 0xcbf29ce484222325) {
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

inline uint64_t StableHashOfNumber(uint64_t number, uint64_t hash) {
  return StableHash({reinterpret_cast<const char*>(&number), sizeof(number)}, hash);
}

// Unpredictable, and different in a forked child.
inline uint64_t RandomId() {
  uint64_t id = 0;
  if (getrandom(&id, sizeof(id), 0) < 0) throw std::system_error(errno, std::generic_category());
  return id;
}

}  // namespace hcclx::inline base
