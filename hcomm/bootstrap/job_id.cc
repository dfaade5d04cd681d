#include "hcomm/bootstrap/job_id.h"

#include <utility>

#include "base/log.h"
#include "base/variable.h"
#include "hcomm/bootstrap/launcher.h"

namespace hcclx::bootstrap {

JobIds SchedulerJobIds(size_t hosts) {
  // The id, and the number of hosts. Ascend's scripts set JOB_ID, and so does Grid Engine.
  constexpr std::pair<const char*, const char*> kVariables[] = {
      {"SLURM_JOB_ID", "SLURM_JOB_NUM_NODES"},
      {"PBS_JOBID", "PBS_NUM_NODES"},
      {"LSB_JOBID", ""},
      {"JOB_ID", "NHOSTS"}};
  JobIds ids;
  for (const auto& [name, size] : kVariables) {
    const Variable id(name);
    if (!id) continue;
    if (ParseUnsigned(Variable(size).text(), 1, UINT32_MAX).value_or(hosts) < hosts) {
      Log(LogLevel::kDebug, name, " does not identify this job, as ", size, " is below ", hosts);
    } else {
      ids.push_back(absl::StrCat(name, "=", id.text()));
    }
  }
  return ids;
}

JobIds LauncherJobIds(uint32_t ranks, const config::Settings& settings) {
  constexpr std::pair<Launcher, const char*> kKnownBy[] = {
      {Launcher::kTorchrun, "TORCHELASTIC_RUN_ID"},
      {Launcher::kOpenMpi, "OMPI_COMM_WORLD_RANK"},
      {Launcher::kHydra, "MPI_LOCALRANKID"},
      {Launcher::kSlurm, "SLURM_STEP_NUM_TASKS"}};
  for (const auto& [launcher, variable] : kKnownBy) {
    if (!Variable(variable)) continue;
    const absl::StatusOr<LauncherInfo> facts = ReadLauncherInfo(launcher, settings);
    if (facts.ok() && facts->size == ranks) return {absl::StrCat(facts->name, "=", facts->job_id)};
    Log(LogLevel::kDebug, "the launcher that set ", variable, " did not start all ", ranks,
        " ranks, so its id does not identify this job");
  }
  return {};
}

}  // namespace hcclx::bootstrap
