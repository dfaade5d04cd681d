#include "plugin/tensorflow/operands.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>

#include "base/hash.h"
#include "hccl/hcom.h"

namespace hcclx::tf {
namespace {

using std::to_string;

struct TypeInfo {
  int32_t type;  // From TensorFlow's types.proto.
  const char* name;
  HcclDataType hccl;
  size_t bytes;
};

constexpr int32_t kBool = 10;
constexpr TypeInfo kTypes[] = {
    {1, "float32", HCCL_DATA_TYPE_FP32, 4},    {2, "float64", HCCL_DATA_TYPE_FP64, 8},
    {3, "int32", HCCL_DATA_TYPE_INT32, 4},     {4, "uint8", HCCL_DATA_TYPE_UINT8, 1},
    {5, "int16", HCCL_DATA_TYPE_INT16, 2},     {6, "int8", HCCL_DATA_TYPE_INT8, 1},
    {9, "int64", HCCL_DATA_TYPE_INT64, 8},     {kBool, "bool", HCCL_DATA_TYPE_UINT8, 1},
    {14, "bfloat16", HCCL_DATA_TYPE_BFP16, 2}, {17, "uint16", HCCL_DATA_TYPE_UINT16, 2},
    {19, "float16", HCCL_DATA_TYPE_FP16, 2},   {22, "uint32", HCCL_DATA_TYPE_UINT32, 4},
    {23, "uint64", HCCL_DATA_TYPE_UINT64, 8},
};

// The most elements that one call takes. Sums of such numbers cannot overflow.
constexpr int64_t kLargestCount = 0x7'FFFF'FFFF;

[[noreturn]] void Refuse(const std::string& why) { throw Failure(kInvalidArgument, why); }

HcclReduceOp OpOf(const std::string& reduction) {
  if (reduction == "prod") return HCCL_REDUCE_PROD;
  if (reduction == "max") return HCCL_REDUCE_MAX;
  return reduction == "min" ? HCCL_REDUCE_MIN : HCCL_REDUCE_SUM;
}

uint64_t CountOf(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), uint64_t{1}, std::multiplies<>());
}

std::string TextOf(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += (text.empty() ? "" : ", ") + to_string(size);
  return "[" + text + "]";
}

Shape NumbersOf(const TensorView& tensor, const std::string& name, uint64_t expected) {
  if (const uint64_t count = CountOf(tensor.shape); count != expected) {
    Refuse(name + " has " + to_string(count) + " numbers but must have " + to_string(expected));
  }
  const auto* first = static_cast<const int64_t*>(tensor.data);
  Shape numbers(first, first + expected);
  for (const int64_t number : numbers) {
    if (number >= 0 && number <= kLargestCount) continue;
    Refuse(name + " has " + to_string(number) + ", which is not from 0 to " +
           to_string(kLargestCount));
  }
  return numbers;
}

int64_t EndOf(const Shape& counts, const Shape& displacements) {
  int64_t end = 0;
  for (size_t i = 0; i < counts.size(); ++i) {
    if (counts[i] > 0) end = std::max(end, displacements[i] + counts[i]);
  }
  return end;
}

void CheckSent(uint64_t sent, uint64_t count) {
  if (sent <= count) return;
  Refuse("the counts reach element " + to_string(sent) + ", but send_data has " + to_string(count));
}

void CheckRanks(const Node& node, const Group& group) {
  const auto refuse = [&](const std::string& fault) {
    Refuse(fault + ", but group \"" + node.group + "\" has " + to_string(group.size) + " ranks");
  };
  if (node.rank >= group.size) refuse("it names rank " + to_string(node.rank));
  if (node.rank_size != 0 && node.rank_size != group.size) {
    refuse("rank_size is " + to_string(node.rank_size));
  }
}

}  // namespace

HcclDataType HcclTypeOf(int32_t type) {
  const TypeInfo* info = std::ranges::find(kTypes, type, &TypeInfo::type);
  return info == std::end(kTypes) ? HCCL_DATA_TYPE_RESERVED : info->hccl;
}

Operands::Operands(const Node& node, Invocation& invocation, const Group& group)
    : op_(OpOf(node.reduction)) {
  const TypeInfo* info = std::ranges::find(kTypes, node.type, &TypeInfo::type);
  if (info == std::end(kTypes) || (node.type == kBool && !node.reduction.empty())) {
    Refuse("its tensor must have an integer or floating-point type");
  }
  CheckRanks(node, group);
  const TensorView tensor = invocation.Input(0);
  Shape shape = tensor.shape;
  type = info->hccl;
  input = tensor.data;
  count = CountOf(shape);
  input_bytes = count * info->bytes;
  description = info->name;
  if (!node.reduction.empty()) description += " " + node.reduction;
  if (node.kind != Kind::kAllToAllV && node.kind != Kind::kAllToAllVC) {
    description += " of shape " + TextOf(shape);
  }
  // Iterations of a loop may overtake each other.
  const uint64_t iteration = invocation.iteration();
  tag_ = iteration == 0
             ? node.sr_tag
             : StableHashOfNumber(iteration, StableHashOfNumber(node.sr_tag, StableHash("")));

  switch (node.kind) {
    case Kind::kAllReduce:
      break;
    case Kind::kBroadcast:
    case Kind::kReduce:
      description += " with root " + to_string(node.rank);
      break;
    case Kind::kAllGather:
      if (shape.empty()) shape = {1};
      shape[0] *= group.size;
      break;
    case Kind::kReduceScatter:
      if (shape.empty() || shape[0] % group.size != 0) {
        Refuse("axis 0 of shape " + TextOf(shape) + " cannot be split among " +
               to_string(group.size) + " ranks");
      }
      shape[0] /= group.size;
      count /= group.size;
      break;
    case Kind::kAllToAllV:
      shape = PrepareAllToAllV(invocation, group);
      break;
    case Kind::kAllToAllVC:
      shape = PrepareAllToAllVC(node, invocation, group);
      break;
    case Kind::kSend:
      CopyInput();  // A send that has started goes on if its run is cancelled.
      return;
    case Kind::kReceive:
      shape = NumbersOf(tensor, "the shape", count);
      count = CountOf(shape);
      input_bytes = 0;
      break;
  }

  const bool in_place = node.kind == Kind::kAllReduce || node.kind == Kind::kBroadcast;
  if (const Status status = invocation.AllocateOutput(shape, in_place, &output); !status.ok()) {
    throw Failure(status.code, status.text);
  }
  const size_t output_bytes = CountOf(shape) * info->bytes;
  if (output_bytes == 0) return;
  const bool is_root = node.rank == group.rank;
  if (node.kind == Kind::kBroadcast && is_root && output != input) {
    std::memcpy(output, input, output_bytes);
  }
  // The call leaves these, or their gaps, unwritten.
  if (node.kind == Kind::kAllToAllV || (node.kind == Kind::kReduce && !is_root)) {
    std::memset(output, 0, output_bytes);
  }
}

Shape Operands::PrepareAllToAllV(const Invocation& invocation, const Group& group) {
  int index = 0;
  for (const char* name :
       {"send_counts", "send_displacements", "recv_counts", "recv_displacements"}) {
    arrays_.push_back(NumbersOf(invocation.Input(++index), name, group.size));
  }
  CheckSent(EndOf(arrays_[0], arrays_[1]), count);
  return {EndOf(arrays_[2], arrays_[3])};
}

Shape Operands::PrepareAllToAllVC(const Node& node, const Invocation& invocation,
                                  const Group& group) {
  if (node.rank != group.rank) {
    Refuse("rank is " + to_string(node.rank) + ", but this is rank " + to_string(group.rank));
  }
  const size_t size = group.size;
  const Shape& matrix =
      arrays_.emplace_back(NumbersOf(invocation.Input(1), "send_count_matrix", size * size));
  description += " with the counts " + TextOf(matrix);
  int64_t sent = 0;
  int64_t received = 0;
  for (size_t peer = 0; peer < size; ++peer) {
    sent += matrix[group.rank * size + peer];
    received += matrix[peer * size + group.rank];
  }
  CheckSent(sent, count);
  return {received};
}

void Operands::CopyInput() {
  if (input == output) return;
  const auto* bytes = static_cast<const std::byte*>(input);
  input_copy_ = std::vector(bytes, bytes + input_bytes);
  input = input_copy_.data();
}

HcclResult Operands::Enqueue(const Node& node, const Stream& stream) const {
  const char* group = node.group.c_str();
  void* in = const_cast<void*>(input);
  aclrtStream on = stream.handle();
  switch (node.kind) {
    case Kind::kAllReduce:
      return HcomAllReduce(nullptr, in, output, count, type, op_, group, on);
    case Kind::kAllGather:
      return HcomAllGather(nullptr, in, output, count, type, group, on);
    case Kind::kReduceScatter:
      return HcomReduceScatter(nullptr, in, output, count, type, op_, group, on);
    case Kind::kBroadcast:
      return HcomBroadcast(nullptr, output, count, type, node.rank, group, on);
    case Kind::kReduce:
      return HcomReduce(nullptr, in, output, count, type, op_, node.rank, group, on);
    case Kind::kAllToAllV:
      return HcomAlltoAllV(in, arrays_[0].data(), arrays_[1].data(), type, output,
                           arrays_[2].data(), arrays_[3].data(), type, group, on, nullptr);
    case Kind::kAllToAllVC:
      return HcomAlltoAllVC(in, arrays_[0].data(), type, output, type, group, on, nullptr);
    case Kind::kSend:
      return HcomSend(nullptr, in, count, type, node.rank, tag_, group, on);
    case Kind::kReceive:
      return HcomReceive(nullptr, output, count, type, node.rank, tag_, group, on);
  }
  return HCCL_E_INTERNAL;
}

}  // namespace hcclx::tf
