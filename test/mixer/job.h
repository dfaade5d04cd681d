#pragma once

#include "test/mixer/scenario.h"

namespace hcclx::test::mixer {

// Forks the scenario's ranks and sees them to their end. They and any complaints go to stderr. It
// changes the environment, so give it a process of its own that has not used the library.
bool RunJob(const Scenario& scenario);

}  // namespace hcclx::test::mixer
