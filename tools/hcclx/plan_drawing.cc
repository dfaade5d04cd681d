#include "tools/hcclx/plan_drawing.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"

namespace hcclx {
namespace {

constexpr uint32_t kLeft = 150;
constexpr uint32_t kTop = 80;
constexpr uint32_t kColumn = 46;
constexpr uint32_t kRow = 48;
constexpr uint32_t kRadius = 11;

// Each step stands to the right of all that it waits for.
std::vector<uint32_t> ColumnsOf(const schedule::Simulation& simulation) {
  std::vector<uint32_t> columns(simulation.events.size());
  for (const uint32_t event : simulation.order) {
    if (event > simulation.first_event[simulation.events[event].rank])
      columns[event] = columns[event - 1] + 1;
    for (const auto& [operand, sender] : simulation.SourcesOf(event)) {
      if (operand.space == schedule::Space::kPeer) {
        columns[event] = std::max(columns[event], columns[sender] + 1);
      }
    }
  }
  return columns;
}

}  // namespace

std::string DrawSchedule(const schedule::Simulation& simulation, const schedule::Topology& topology,
                         const std::string& title) {
  const std::vector<uint32_t> columns = ColumnsOf(simulation);
  const auto x_of = [&](uint32_t event) { return kLeft + kColumn * columns[event]; };
  const auto y_of = [&](uint32_t event) { return kTop + kRow * simulation.events[event].rank; };
  const auto server_of = [&](uint32_t event) {
    return topology.server_of(simulation.events[event].rank);
  };
  uint32_t width = 660;
  std::string lines;
  std::string steps;
  for (uint32_t id = 0; id < simulation.events.size(); ++id) {
    const schedule::Simulation::Event& event = simulation.events[id];
    width = std::max(width, x_of(id) + kColumn);
    const uint32_t hue = 360 * event.chunk / simulation.chunks;
    for (const auto& [operand, sender] : simulation.SourcesOf(id)) {
      if (operand.space != schedule::Space::kPeer) continue;
      absl::StrAppendFormat(
          &lines, "<line x1='%d' y1='%d' x2='%d' y2='%d' stroke='hsl(%d,70%%,40%%)'%s/>\n",
          x_of(sender), y_of(sender), x_of(id), y_of(id), hue,
          server_of(sender) == server_of(id) ? "" : " stroke-dasharray='5 3'");
    }
    absl::StrAppendFormat(&steps,
                          "<rect x='%d' y='%d' width='%d' height='%d' rx='%d' stroke='black' "
                          "fill='hsl(%d,70%%,85%%)'/><text x='%d' y='%d' text-anchor='middle'>%d"
                          "</text>\n",
                          x_of(id) - kRadius, y_of(id) - kRadius, 2 * kRadius, 2 * kRadius,
                          event.sources > 1 ? 0 : kRadius, hue, x_of(id), y_of(id) + 4,
                          event.chunk);
  }
  std::string svg = absl::StrFormat(
      "<svg xmlns='http://www.w3.org/2000/svg' width='%d' height='%d' font-family='sans-serif' "
      "font-size='12'>\n<rect width='100%%' height='100%%' fill='white'/>\n"
      "<text x='10' y='22' font-size='16'>%s</text>\n<text x='10' y='42'>Time runs to the right. "
      "Numbers are chunks; squares reduce, circles copy. Dashed messages cross servers.</text>\n",
      width, kTop + kRow * simulation.ranks - kRow / 2, title);
  for (uint32_t rank = 0; rank < simulation.ranks; ++rank) {
    absl::StrAppendFormat(&svg, "<text x='10' y='%d'>rank %d, server %d</text>\n",
                          kTop + kRow * rank + 4, rank, topology.server_of(rank));
  }
  return svg + lines + steps + "</svg>\n";
}

}  // namespace hcclx
