#pragma once

#include <cstdint>
#include <string>

#include "test/mixer/scenario.h"

namespace hcclx::test::mixer {

// Sets of communicators and of the job's ranks are bits.
struct Diagnosis {
  uint32_t reporter = 0;
  uint32_t comms = 0;  // It is from one of these.
  uint32_t named = 0;
  std::string text;
};

// The part of a diagnosis that assigns blame, without what it quotes of later events.
std::string BlamingPart(const std::string& text);

// Says why the scenario's fault does not justify the diagnosis; null if it does.
const char* FindWrongBlame(const Scenario& scenario, const Diagnosis& diagnosis);

}  // namespace hcclx::test::mixer
