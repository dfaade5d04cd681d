#include "tools/hcclx/trace.h"

#include <algorithm>
#include <fstream>
#include <iostream>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "hcomm/schedule/algorithms.h"
#include "tools/hcclx/json_output.h"
#include "tools/hcclx/timeline.h"

namespace hcclx {
namespace {

using Kind = trace::TraceRecord::Kind;

constexpr size_t kMostListed = 16;

struct Totals {
  uint32_t rank = 0;
  size_t calls = 0;
  double moving = 0;  // Nanoseconds, like those below.
  double waiting = 0;
  double caused = 0;
};

// The worst first.
std::vector<Totals> ComputeTotals(const Timeline& timeline, CausedWaits caused) {
  std::vector<Totals> all;
  for (const auto& [number, rank] : timeline.ranks) {
    Totals& totals = all.emplace_back(Totals{number, rank.calls.size()});
    totals.caused = caused.by_rank[number];
    for (const Timeline::Entry& entry : rank.calls) {
      totals.moving += entry.record.moving;
      totals.waiting += entry.waiting();
    }
  }
  std::ranges::stable_sort(all, std::greater(), &Totals::caused);
  return all;
}

std::string NameWithHost(const Timeline& timeline, uint32_t number) {
  const Timeline::Rank& rank = timeline.ranks.at(number);
  if (!rank.recorded) return absl::StrCat("rank ", number);
  return absl::StrCat("rank ", number, " (host ", Printable(rank.host), ", pid ", rank.pid, ")");
}

std::string FormatRanks(const std::set<uint32_t>& ranks) {
  const auto last = std::next(ranks.begin(), std::min(ranks.size(), kMostListed));
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                      absl::StrJoin(ranks.begin(), last, ", "),
                      last == ranks.end() ? "" : absl::StrCat("... (", ranks.size(), " in all)"));
}

// Writes Chrome's trace event format one event at a time, since there may be millions.
class ChromeWriter {
 public:
  ChromeWriter(const Timeline& timeline, std::ostream& out) : timeline_(timeline), out_(out) {
    for (const auto& [number, rank] : timeline.ranks) {
      if (!rank.calls.empty()) origin_ = std::min(origin_, rank.calls.front().record.begin);
    }
  }

  void Write(const std::vector<Totals>& totals) {
    out_ << R"({"displayTimeUnit":"ns","traceEvents":[)";
    for (const auto& [number, rank] : timeline_.ranks) {
      if (rank.recorded) WriteRank(number, rank);
    }
    Json ranks = Json::array();
    for (const Totals& of : totals) {
      ranks.push_back({{"rank", of.rank},
                       {"calls", of.calls},
                       {"moving_us", of.moving / 1e3},
                       {"waiting_us", of.waiting / 1e3},
                       {"caused_us", of.caused / 1e3}});
    }
    out_ << "\n],\n\"hcclx\":" << ToText({{"version", 1}, {"ranks", ranks}}) << "}\n";
  }

 private:
  struct Track {
    uint64_t tid;
    int64_t free_from;
  };

  void WriteRank(uint32_t number, const Timeline::Rank& rank) {
    pid_ = number;
    Metadata("process_name", 0, {{"name", NameWithHost(timeline_, number)}});
    Metadata("process_sort_index", 0, {{"sort_index", number}});
    // Slices of one track must nest, so calls that run side by side get a track each.
    std::map<const trace::TraceMember*, std::vector<Track>> tracks_by_member;
    for (const Timeline::Entry& entry : rank.calls) {
      std::vector<Track>& tracks = tracks_by_member[entry.member];
      auto track = std::ranges::find_if(
          tracks, [&](const Track& one) { return one.free_from <= entry.record.begin; });
      if (track == tracks.end()) {
        track = tracks.insert(track, {++last_tid_});
        Metadata("thread_name", track->tid, {{"name", NameOf(*entry.member)}});
      }
      track->free_from = entry.record.end;
      WriteCall(entry, track->tid);
    }
  }

  void WriteCall(const Timeline::Entry& entry, uint64_t tid) {
    const trace::TraceRecord& record = entry.record;
    const Call call = entry.call();
    Json args = {
        {"call", Describe(call)},
        {"communicator", NameOf(*entry.member)},
        {"rank", entry.member->rank},
        {"moving_us", record.moving / 1e3},
        {"waiting_us", entry.waiting() / 1e3},
        {"result", record.kind == Kind::kDone      ? "ok"
                   : record.kind == Kind::kRunning ? "unfinished"
                                                   : absl::StrCat("error ", record.result)}};
    const char* name = call.receives ? "receive" : "send";
    if (!call.is_p2p()) {
      name = call.traits().name;
      args["sequence"] = record.sequence;
      args["algorithm"] = AlgorithmNameOf(call.signature);
    }
    Slice("call", record.begin, record.end, name, tid, std::move(args));
    for (const auto& [begin, end, peer, away] : entry.intervals) {
      if (away) {
        Slice("away", begin, end, "not running", tid, Json::object());
      } else if (peer == trace::kNoPeer) {
        Slice("wait", begin, end, "wait", tid, Json::object());
      } else {
        Slice("wait", begin, end, absl::StrCat("wait for rank ", peer), tid, {{"peer", peer}});
      }
    }
  }

  void Metadata(const char* name, uint64_t tid, Json args) {
    Event({{"ph", "M"}, {"name", name}, {"pid", pid_}, {"tid", tid}, {"args", std::move(args)}});
  }

  void Slice(const char* category, int64_t begin, int64_t end, const std::string& name,
             uint64_t tid, Json args) {
    Event({{"ph", "X"},
           {"cat", category},
           {"ts", (begin - origin_) / 1e3},
           {"dur", (end - begin) / 1e3},
           {"name", name},
           {"pid", pid_},
           {"tid", tid},
           {"args", std::move(args)}});
  }

  void Event(const Json& event) { out_ << std::exchange(separator_, ",\n") << ToText(event); }

  const Timeline& timeline_;
  std::ostream& out_;
  int64_t origin_ = std::numeric_limits<int64_t>::max();
  uint32_t pid_ = 0;
  uint64_t last_tid_ = 1'000'000;  // Above every pid: viewers take an equal tid for a main thread.
  const char* separator_ = "\n";
};

// For each communicator whose calls went wrong, where each rank was in the first such collective.
void ReportIncompleteCalls(const Timeline& timeline, std::ostream& out) {
  struct IncompleteCall {
    const Timeline::Entry* first = nullptr;
    std::map<std::string, std::set<uint32_t>> ranks_by_outcome;
  };
  const auto key = [](const trace::TraceMember* member) {
    return std::pair(member->job, member->communicator);
  };
  std::map<std::pair<uint64_t, uint64_t>, IncompleteCall> incomplete_calls;
  for (const auto& [number, rank] : timeline.ranks) {
    for (const Timeline::Entry& entry : rank.calls) {
      if (entry.record.kind == Kind::kDone || entry.call().is_p2p()) continue;
      const Timeline::Entry*& first = incomplete_calls[key(entry.member)].first;
      if (first == nullptr || entry.record.sequence < first->record.sequence) first = &entry;
    }
  }
  for (auto& [communicator, incomplete] : incomplete_calls) {
    for (const auto& [number, rank] : timeline.ranks) {
      if (std::ranges::find(rank.members, communicator, key) == rank.members.end()) continue;
      const char* outcome = "never entered it";
      for (const Timeline::Entry& entry : rank.calls) {
        if (key(entry.member) != communicator) continue;
        if (entry.record.sequence == incomplete.first->record.sequence) {
          constexpr const char* kOutcomes[] = {"never left it", "finished it", "failed in it"};
          outcome = kOutcomes[static_cast<size_t>(entry.record.kind)];
        }
      }
      incomplete.ranks_by_outcome[outcome].insert(number);
    }
    const auto format = [](std::string* text, const auto& group) {
      absl::StrAppend(text, FormatRanks(group.second), " ", group.first);
    };
    out << "In " << Quoted(NameOf(*incomplete.first->member)) << ", "
        << Describe(incomplete.first->call())
        << " did not complete: " << absl::StrJoin(incomplete.ranks_by_outcome, "; ", format)
        << ".\n";
  }
}

void ReportMissingData(const Timeline& timeline, std::ostream& out) {
  std::set<uint32_t> missing;
  std::set<uint32_t> overwritten;
  for (const auto& [number, rank] : timeline.ranks) {
    if (!rank.recorded) missing.insert(number);
    if (rank.complete_since != Timeline::kSinceStart) overwritten.insert(number);
  }
  if (!missing.empty()) {
    out << "There is no file of " << FormatRanks(missing) << ", so no wait is followed further.\n";
  }
  if (!overwritten.empty()) {
    out << "The oldest records of " << FormatRanks(overwritten)
        << " were overwritten; raise HCCLX_TRACE_RECORDS to keep more.\n";
  }
  for (const std::string& note : timeline.notes) out << note << "\n";
}

void ReportWaits(const Timeline& timeline, const std::vector<Totals>& totals, double mutual,
                 std::ostream& out) {
  double all = mutual;
  for (const Totals& of : totals) all += of.caused;
  if (const Totals& worst = totals.front(); worst.caused > 0) {
    out << absl::StrFormat("%s made the others wait longest: %.3f ms, %.0f%% of the waiting.\n",
                           NameWithHost(timeline, worst.rank), worst.caused / 1e6,
                           100 * worst.caused / all);
  } else {
    out << "No one rank made the others wait.\n";
  }
  out << "\n rank     calls     moving ms    waiting ms  made others wait ms\n";
  for (const Totals& of : std::span(totals).first(std::min(totals.size(), kMostListed))) {
    out << absl::StrFormat("%5d %9d %13.3f %13.3f %20.3f\n", of.rank, of.calls, of.moving / 1e6,
                           of.waiting / 1e6, of.caused / 1e6);
  }
  if (totals.size() > kMostListed) out << "  and " << totals.size() - kMostListed << " more\n";
  out << "\n";
  if (mutual > all / 10) {
    out << absl::StrFormat(
        "Ranks waited for one another for %.3f ms: a link's delay, a lack of "
        "cores, or a deadlock.\n",
        mutual / 1e6);
  }
}

}  // namespace

absl::StatusOr<int> MergeTraces(const TraceOptions& options) {
  if (options.output.ends_with(trace::kTraceSuffix)) {
    return Error(HCCL_E_PARA, "-o names a rank's trace file; name a .json file");
  }
  HCCLX_ASSIGN_OR_RETURN(Timeline timeline, ReadTimeline(options.inputs));
  AlignClocks(timeline);
  const CausedWaits caused = AttributeWaits(timeline);
  const std::vector<Totals> totals = ComputeTotals(timeline, caused);
  if (!options.output.empty()) {
    std::ofstream out(options.output);
    if (out) ChromeWriter(timeline, out).Write(totals);
    if (!out.flush()) return SystemError(absl::StrCat("cannot write ", Printable(options.output)));
  }
  ReportWaits(timeline, totals, caused.mutual, std::cout);
  ReportIncompleteCalls(timeline, std::cout);
  ReportMissingData(timeline, std::cout);
  return 0;
}

}  // namespace hcclx
