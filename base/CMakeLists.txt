hcclx_library(hcclx_base
  SOURCES backoff.cc cgroup.cc copy.cc cpu_quota.cc fd.cc log.cc status.cc text.cc thread.cc
    variable.cc
  LIBRARIES absl::status absl::statusor absl::strings absl::str_format Threads::Threads)
