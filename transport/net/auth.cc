#include "transport/net/auth.h"

#include <sodium.h>

#include <cstddef>
#include <stdexcept>
#include <string>

#include "base/fd.h"

namespace hcclx::transport {
namespace {

void StartSodium() {
  static const int result = [] {
    const StdioGuard guard;
    return sodium_init();
  }();
  if (result < 0) throw std::runtime_error("libsodium does not start");
}

}  // namespace

Secret RandomSecret() {
  StartSodium();
  Secret secret;
  randombytes_buf(secret.data(), secret.size());
  return secret;
}

Secret Hmac(const Secret& key, absl::string_view text) {
  StartSodium();
  Secret result;
  crypto_auth_hmacsha256(result.data(), reinterpret_cast<const uint8_t*>(text.data()), text.size(),
                         key.data());
  return result;
}

Proof Prove(Prover prover, const Secret& secret, const Hello& hello, const Nonce& challenge) {
  std::string text(1, static_cast<char>(prover));
  text.append(reinterpret_cast<const char*>(&hello), offsetof(Hello, proof));
  text.append(reinterpret_cast<const char*>(challenge.data()), challenge.size());
  return Hmac(secret, text);
}

bool SameProof(const Proof& one, const Proof& other) {
  return crypto_verify_32(one.data(), other.data()) == 0;
}

}  // namespace hcclx::transport
