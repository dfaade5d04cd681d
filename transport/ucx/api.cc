#include "transport/ucx/api.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <mutex>
#include <utility>
#include <vector>

#include "base/lifetime.h"

namespace hcclx::transport::ucx {
namespace {

constexpr unsigned kOldestMinorVersion = 13;

absl::Status Unusable(absl::string_view cause) {
  return Error(HCCL_E_UNAVAIL, "HCCLX_TRANSPORT asks for UCX, but ", cause, "; install UCX 1.",
               kOldestMinorVersion, " or later, put its folder on LD_LIBRARY_PATH, or unset ",
               "HCCLX_TRANSPORT");
}

// As it loads, UCX rewrites libc's mmap and munmap, which crashes a thread that is inside them.
// Only a variable stops that, and setenv would race with other threads' getenv. So UCX loads under
// a copy of the environment, which stays allocated for those threads.
void* OpenKeepingLibc() {
  static char no_patches[] = "UCX_MEM_EVENTS=n";
  struct Environment {
    std::vector<char*> entries;
  };
  std::vector<char*>& entries = ProcessWide<Environment>().entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry)
    entries.push_back(*entry);
  entries.insert(entries.end(), {no_patches, nullptr});
  char** const original = std::exchange(environ, entries.data());
  void* library = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  environ = original;
  return library;
}

// As it loads, UCX takes these signals for its own debugging. SIGHUP would no longer end a rank.
void* OpenKeepingSignals() {
  constexpr std::array kTaken = {SIGHUP, SIGILL, SIGSEGV, SIGBUS, SIGFPE};
  std::array<struct sigaction, kTaken.size()> actions{};
  for (size_t at = 0; at < kTaken.size(); ++at) sigaction(kTaken[at], nullptr, &actions[at]);
  void* library = OpenKeepingLibc();
  for (size_t at = 0; at < kTaken.size(); ++at) sigaction(kTaken[at], &actions[at], nullptr);
  return library;
}

absl::Status Load() {
  if (api.minor_version != 0) {
    return Error(HCCL_E_UNAVAIL, "UCX does not work in a fork of a process that has used it; ",
                 "start a new program, or unset HCCLX_TRANSPORT");
  }
  void* library = OpenKeepingSignals();
  if (library == nullptr) return Unusable(dlerror());
#define HCCLX_UCX_FIND(name)                                              \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, #name)); \
  if (api.name == nullptr) return Unusable(dlerror());
  HCCLX_UCX_CALLS(HCCLX_UCX_FIND)
#undef HCCLX_UCX_FIND
  unsigned major = 0, minor = 0, release = 0;
  api.ucp_get_version(&major, &minor, &release);
  if (minor < kOldestMinorVersion)
    return Unusable(absl::StrCat("this one is ", api.ucp_get_version_string()));
  api.minor_version = minor;
  return absl::OkStatus();
}

}  // namespace

absl::Status LoadApi() {
  struct Loaded {
    std::once_flag once;
    absl::Status status;
  };
  auto& loaded = ProcessWide<Loaded>();
  std::call_once(loaded.once, [&] { loaded.status = Load(); });
  return loaded.status;
}

absl::Status ToStatus(ucs_status_t status, absl::string_view action, absl::string_view fix) {
  if (status == UCS_OK) return absl::OkStatus();
  return Error(HCCL_E_NETWORK, "UCX cannot ", action, ": ", api.ucs_status_string(status),
               fix.empty() ? "" : "; ", fix);
}

}  // namespace hcclx::transport::ucx
