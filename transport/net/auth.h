// The greeting with which every connection begins, and the proofs that both ends know a secret.
//
//   caller -> Hello      with a nonce, and HMAC(secret, "hello", the rest of the Hello)
//   caller <- Challenge  with a nonce, and HMAC(secret, "listener", Hello, that nonce)
//   caller -> Proof      HMAC(secret, "caller", Hello, that nonce)
//
// The secret itself is never sent, and a caller that lacks it gets no HMAC to guess from: only four
// zero bytes, which say that retrying is useless. On a Unix socket the Hello is all, since both
// ends check the other's user id and nobody can record it.
#pragma once

#include <array>
#include <cstdint>

#include "absl/strings/string_view.h"

namespace hcclx::transport {

using Secret = std::array<uint8_t, 32>;
using Nonce = Secret;
using Proof = Secret;

// Both ends have the same byte order: the magic word would not match otherwise.
struct Hello {
  static constexpr uint32_t kMagic = 0x584c4348;
  static constexpr uint16_t kProtocolVersion = 4;
  // Purposes. Those of data links count from 0.
  static constexpr uint16_t kControl = 0xff00;
  static constexpr uint16_t kOneMessage = 0xff01;
  static constexpr uint16_t kRendezvous = 0xff02;
  // These two need no secret, but work only over a Unix socket.
  static constexpr uint16_t kStatus = 0xff03;
  static constexpr uint16_t kDuplicate = 0xff04;

  uint32_t magic = kMagic;
  uint16_t version = kProtocolVersion;
  uint16_t purpose = 0;
  uint32_t from = 0;
  uint32_t generation = 0;  // Of a link: see socket_cache.h.
  uint64_t communicator = 0;
  Nonce nonce{};
  Proof proof{};
};
static_assert(sizeof(Hello) == 88);

struct Challenge {
  Nonce nonce{};
  Proof proof{};
};

Secret RandomSecret();
// HMAC-SHA-256.
Secret Hmac(const Secret& key, absl::string_view text);

enum class Prover : uint8_t { kHello, kListener, kCaller };
Proof Prove(Prover prover, const Secret& secret, const Hello& hello, const Nonce& challenge = {});
// In constant time.
bool SameProof(const Proof& one, const Proof& other);

}  // namespace hcclx::transport
