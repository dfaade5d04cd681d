#include "hcomm/bootstrap/identity.h"

#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <fstream>

#include "absl/strings/str_cat.h"
#include "base/fd.h"
#include "base/hash.h"
#include "base/lifetime.h"

namespace hcclx::bootstrap {

std::string HostName() {
  utsname names{};
  uname(&names);
  return names.nodename;
}

std::string MachineId() {
  std::string id;
  const StdioGuard guard;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> id;
  return id.empty() ? HostName() : id;
}

std::string HostId() {
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  return absl::StrCat(MachineId(), "/", network.st_ino, "/", geteuid());
}

uint64_t ProcessId() {
  struct Id {
    uint64_t value = RandomId();
  };
  return ProcessWide<Id>().value;
}

}  // namespace hcclx::bootstrap
