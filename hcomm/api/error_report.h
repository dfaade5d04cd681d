// Tells people of a failed call, since most programs print only its code.
#pragma once

#include "base/status.h"

namespace hcclx::api {

// Logs the cause unless it is no fault. A refused operator is also kept for peers' diagnoses, and a
// failed start-up for hcclx run.
void ReportError(absl::string_view function, const absl::Status& status);

}  // namespace hcclx::api
