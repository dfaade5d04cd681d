#include "test/mixer/operands.h"

#include <algorithm>
#include <cstring>

namespace hcclx::test::mixer {
namespace {

// Data repeats after this many elements, which keeps the reference cheap. It is prime, so a tile
// or a block that lands in the wrong place shows.
constexpr uint64_t kPeriod = 1021;
constexpr uint64_t kShiftPerDestination = 101;

}  // namespace

Operands::Operands(const Scenario& scenario, const Call& call, uint32_t job_rank)
    : scenario_(scenario),
      call_(call),
      rank_(scenario.RankIn(call.comm, job_rank)),
      size_(scenario.comms[call.comm].size()),
      width_(BytesPer(call.type)),
      seed_(Hash(call.seed, job_rank)) {
  ListBlocks();
  const bool displaced = !call.counts.empty() && !AsMatrix();
  PlaceBlocks(inputs_, displaced && call.op != Op::kAllGatherV, Hash(seed_, 1));
  PlaceBlocks(outputs_, displaced && call.op != Op::kReduceScatterV, Hash(seed_, 2));

  const auto allocate = [&](const std::vector<Block>& blocks, uint64_t salt) {
    uint64_t end = 0;
    for (const Block& block : blocks) end = std::max(end, block.offset + block.count);
    // Even where a rank has no block, the buffer is as large as the operator's count says.
    return std::make_shared<Buffer>(std::max(end, call.count) * width_, call.reduces() ? width_ : 1,
                                    Hash(seed_, salt), call.device_memory);
  };
  const bool gathers = call.op == Op::kAllGather || call.op == Op::kAllGatherV;
  const bool in_place = call.op == Op::kBroadcast || call.message() ||
                        (call.op < Op::kAllToAll && Hash(seed_, 3) % 3 == 0);
  if (!in_place) {
    input_ = allocate(inputs_, 4);
    output_ = allocate(outputs_, 5);
  } else if (gathers) {
    input_ = output_ = allocate(outputs_, 5);
    input_at_ = outputs_[rank_].offset * width_;
  } else {
    input_ = output_ = allocate(inputs_, 4);
    if (!inputs_.empty()) output_at_ = inputs_[inputs_.size() > 1 ? rank_ : 0].offset * width_;
  }
  if (inputs_.empty()) return;
  const Bytes pattern = Pattern(rank_);
  for (const Block& block : inputs_) {
    Write(block, pattern, input_->data() + input_at_);
    Write(block, pattern, input_->expected() + input_at_);
  }
}

void Operands::ListBlocks() {
  const auto count = [&](uint32_t source, uint32_t destination) {
    if (call_.op == Op::kAllToAllV) return call_.counts[source * size_ + destination];
    if (call_.counts.empty()) return call_.count;
    return call_.counts[call_.op == Op::kAllGatherV ? source : destination];
  };
  const auto give = [&](uint32_t to) { inputs_.push_back({0, count(rank_, to), rank_, to}); };
  const auto take = [&](uint32_t from, uint32_t to) {
    outputs_.push_back({0, count(from, to), from, to});
  };
  const auto give_each = [&] {
    for (uint32_t to = 0; to < size_; ++to) give(to);
  };
  const auto take_each = [&](uint32_t to) {
    for (uint32_t from = 0; from < size_; ++from) take(from, to);
  };
  const bool is_root = call_.root == rank_;
  switch (call_.op) {
    case Op::kAllReduce:
    case Op::kReduce:
      give(0);
      if (call_.op == Op::kAllReduce || is_root) take(kAllRanks, 0);
      return;
    case Op::kReduceScatter:
    case Op::kReduceScatterV:
      give_each();
      return take(kAllRanks, rank_);
    case Op::kBroadcast:
      return is_root ? give(0) : take(call_.root, 0);
    case Op::kScatter:
      if (is_root) give_each();
      return take(call_.root, rank_);
    case Op::kAllGather:
    case Op::kAllGatherV:
      give(0);
      return take_each(0);
    case Op::kAllToAll:
    case Op::kAllToAllV:
      give_each();
      return take_each(rank_);
    case Op::kSend:
      return give(call_.peer);
    case Op::kReceive:
      return take(call_.peer, rank_);
    case Op::kBarrier:
      return;
  }
}

// Displaced blocks have gaps between them, and any of them may come first.
void Operands::PlaceBlocks(std::vector<Block>& blocks, bool displaced, uint64_t seed) const {
  uint64_t offset = 0;
  for (size_t step = 0; step < blocks.size(); ++step) {
    Block& block = blocks[(step + (displaced ? seed % size_ : 0)) % blocks.size()];
    block.offset = offset + (displaced ? Hash(seed, step) % 4 : 0);
    offset = block.offset + block.count;
  }
}

// It depends on the call's number and not on its place in the program, so a call that is paired
// with another after a missing one still has one right result.
Bytes Operands::Pattern(uint32_t source) const {
  const uint64_t seed =
      Hash(Hash(scenario_.seed, call_.comm), call_.number, call_.message() ? call_.tag + 1 : 0);
  if (!call_.reduces()) {
    return ExactValues(HCCL_DATA_TYPE_UINT8, HCCL_REDUCE_SUM, seed, source, kPeriod * width_);
  }
  if (source != kAllRanks) return ExactValues(call_.type, call_.reduction, seed, source, kPeriod);
  std::vector<Bytes> inputs(size_);
  for (uint32_t rank = 0; rank < size_; ++rank) {
    inputs[rank] = ExactValues(call_.type, call_.reduction, seed, rank, kPeriod);
  }
  return Reduced(call_.type, call_.reduction, inputs);
}

void Operands::Write(const Block& block, const Bytes& pattern, std::byte* buffer) const {
  size_t from = block.destination * kShiftPerDestination * width_;
  std::byte* to = buffer + block.offset * width_;
  for (size_t left = block.count * width_; left > 0; from = 0) {
    const size_t bytes = std::min(left, pattern.size() - from);
    std::memcpy(to, pattern.data() + from, bytes);
    to += bytes;
    left -= bytes;
  }
}

bool Operands::Agrees(uint32_t source) const {
  for (const Round& round : scenario_.programs[scenario_.comms[call_.comm][source]]) {
    for (const Call& theirs : round) {
      if (theirs.comm != call_.comm || theirs.number != call_.number) continue;
      if (call_.message()) {
        if (theirs.op != Op::kSend || theirs.peer != rank_ || theirs.tag != call_.tag) continue;
        return theirs.type == call_.type && theirs.count == call_.count;
      }
      if (theirs.message()) continue;
      if (call_.op != Op::kAllToAllV) return static_cast<const Arguments&>(theirs) == call_;
      const size_t pair = source * size_ + rank_;
      return theirs.op == call_.op && theirs.type == call_.type &&
             theirs.counts[pair] == call_.counts[pair];
    }
  }
  return false;
}

std::string Operands::Check(bool succeeded) {
  // A rank can finish a call whose result needs nothing from a rank that disagrees.
  for (uint32_t rank = 0; succeeded && rank < size_; ++rank) {
    const bool needed =
        call_.op == Op::kBarrier || std::ranges::any_of(outputs_, [&](const Block& block) {
          return block.count > 0 && (block.source == rank || block.source == kAllRanks);
        });
    if (needed && !Agrees(rank)) return Text("its rank ", rank, " made no such call");
  }
  for (const Block& block : outputs_) {
    if (block.count == 0) continue;
    const size_t at = output_at_ + block.offset * width_;
    if (succeeded) {
      Write(block, Pattern(block.source), output_->expected() + output_at_);
    } else {
      std::memcpy(output_->expected() + at, output_->data() + at, block.count * width_);
    }
  }
  return FindDifference();
}

std::string Operands::FindDifference() const {
  if (const std::string found = output_->FindDifference(); !found.empty()) {
    return (input_ == output_ ? "in place, " : "in the output, ") + found;
  }
  const std::string found = input_ == output_ ? "" : input_->FindDifference();
  return found.empty() ? "" : "in the input, " + found;
}

void Operands::Refill() {
  output_->Fill(Hash(seed_, 6));
  if (input_ != output_) input_->Fill(Hash(seed_, 7));
}

HcclSendRecvItem Operands::BatchItem() const {
  return {call_.op == Op::kSend ? HCCL_SEND : HCCL_RECV, input_->data(), call_.count, call_.type,
          call_.peer};
}

HcclResult Operands::Issue(HcclComm comm, aclrtStream stream) const {
  const auto column = [](const std::vector<Block>& blocks, uint64_t Block::*field) {
    std::vector<uint64_t> values(blocks.size());
    for (size_t at = 0; at < blocks.size(); ++at) values[at] = blocks[at].*field;
    return values;
  };
  // These end with this function, while the call may still be queued.
  const std::vector<uint64_t> in_counts = column(inputs_, &Block::count);
  const std::vector<uint64_t> in_offsets = column(inputs_, &Block::offset);
  const std::vector<uint64_t> out_counts = column(outputs_, &Block::count);
  const std::vector<uint64_t> out_offsets = column(outputs_, &Block::offset);
  void* in = input_->data() + input_at_;
  void* out = output_->data() + output_at_;
  const auto& [op, type, reduction, root, count, counts] = static_cast<const Arguments&>(call_);
  switch (op) {
    case Op::kAllReduce:
      return HcclAllReduce(in, out, count, type, reduction, comm, stream);
    case Op::kReduce:
      return HcclReduce(in, out, count, type, reduction, root, comm, stream);
    case Op::kReduceScatter:
      return HcclReduceScatter(in, out, count, type, reduction, comm, stream);
    case Op::kReduceScatterV:
      return HcclReduceScatterV(in, in_counts.data(), in_offsets.data(), out, counts[rank_], type,
                                reduction, comm, stream);
    case Op::kBroadcast:
      return HcclBroadcast(in, count, type, root, comm, stream);
    case Op::kScatter:
      return HcclScatter(root == rank_ ? in : nullptr, out, count, type, root, comm, stream);
    case Op::kAllGather:
      return HcclAllGather(in, out, count, type, comm, stream);
    case Op::kAllGatherV:
      return HcclAllGatherV(in, counts[rank_], out, out_counts.data(), out_offsets.data(), type,
                            comm, stream);
    case Op::kAllToAll:
      return HcclAlltoAll(in, count, type, out, count, type, comm, stream);
    case Op::kAllToAllV:
      if (AsMatrix()) return HcclAlltoAllVC(in, counts.data(), type, out, type, comm, stream);
      return HcclAlltoAllV(in, in_counts.data(), in_offsets.data(), type, out, out_counts.data(),
                           out_offsets.data(), type, comm, stream);
    case Op::kSend:
      if (call_.tag == 0) return HcclSend(in, count, type, call_.peer, comm, stream);
      return HcclxSend(in, count, type, call_.peer, call_.tag, comm, stream);
    case Op::kReceive:
      if (call_.tag == 0) return HcclRecv(out, count, type, call_.peer, comm, stream);
      return HcclxRecv(out, count, type, call_.peer, call_.tag, comm, stream);
    default:
      return HcclBarrier(comm, stream);
  }
}

}  // namespace hcclx::test::mixer
