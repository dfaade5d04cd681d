#include "base/copy.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace hcclx::inline base {
namespace {

// It waits for memory, so wider vectors would add nothing.
template <bool kClaims>
void CopyAhead(std::byte* to, const std::byte* from, size_t bytes) {
  size_t at = 0;
  if (bytes > kPrefetchBytes + kCacheLine) {
    std::memcpy(to, from, kCacheLine);
    for (at = BytesToNextLine(to); bytes - at > kPrefetchBytes; at += kCacheLine) {
      if constexpr (kClaims) {
        PrefetchForWriting(from + at + kPrefetchBytes);
      } else {
        __builtin_prefetch(from + at + kPrefetchBytes);
      }
      PrefetchForWriting(to + at + kPrefetchBytes);
      std::memcpy(to + at, from + at, kCacheLine);
    }
  }
  if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
}

bool IsSkylakeServer() noexcept {
#if defined(__x86_64__)
  __builtin_cpu_init();
  return __builtin_cpu_is("skylake-avx512") || __builtin_cpu_is("cascadelake") ||
         __builtin_cpu_is("cooperlake");
#else
  return false;
#endif
}

}  // namespace

bool prefetching_pays = IsSkylakeServer();

void PrefetchingCopy(std::byte* to, const std::byte* from, size_t bytes) {
  CopyAhead</*kClaims=*/false>(to, from, bytes);
}

bool CopyAndPrefetchForWrite(std::byte* to, const std::byte* from, size_t bytes) {
  if (prefetching_pays) CopyAhead</*kClaims=*/true>(to, from, bytes);
  return prefetching_pays;
}

void StreamingCopy(std::byte* to, const std::byte* from, size_t bytes) {
  size_t at = 0;
#if defined(__x86_64__)
  // The source is in main memory too, and a page ahead hides that better than the processor does.
  constexpr size_t kAhead = 4096;
  if (bytes >= kCacheLine) {
    at = BytesToNextLine(to);
    std::memcpy(to, from, at);
    for (; bytes - at >= kCacheLine; at += kCacheLine) {
      if (bytes - at > kAhead) __builtin_prefetch(from + at + kAhead);
      const auto* source = reinterpret_cast<const __m128i*>(from + at);
      auto* line = reinterpret_cast<__m128i*>(to + at);
      for (int part = 0; part < 4; ++part) {
        _mm_stream_si128(line + part, _mm_loadu_si128(source + part));
      }
    }
    _mm_sfence();
  }
#endif
  if (at < bytes) std::memcpy(to + at, from + at, bytes - at);
}

}  // namespace hcclx::inline base
