// The arithmetic of reduce.cc on one vector: the operations, and the formats of elements.
//
// Highway's form of include guard, which lets the file in once per target.
#if defined(HCCLX_REDUCE_LANES_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef HCCLX_REDUCE_LANES_H_
#undef HCCLX_REDUCE_LANES_H_
#else
#define HCCLX_REDUCE_LANES_H_
#endif

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace hcclx::device::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class V>
constexpr bool kIsFloat = std::is_floating_point_v<hn::TFromV<V>>;

// Sets every bit of the lanes of `v` where `test` is NaN, which makes them NaN too.
template <class V>
HWY_INLINE V NanWhere(V test, V v) {
  return hn::Or(v, hn::VecFromMask(hn::DFromV<V>(), hn::IsNaN(test)));
}

// ---- Operations

struct Sum {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    return hn::Add(a, b);
  }
};

struct Product {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    if constexpr (sizeof(hn::TFromV<V>) == 1) {
      // x86 cannot multiply bytes, so the even and the odd ones take turns in 16-bit lanes.
      const hn::Repartition<uint16_t, hn::DFromV<V>> d;
      const auto x = hn::BitCast(d, a), y = hn::BitCast(d, b), low = hn::Set(d, 0xFF);
      const auto odd = hn::Mul(hn::ShiftRight<8>(x), hn::AndNot(low, y));
      return hn::BitCast(hn::DFromV<V>(), hn::Or(odd, hn::And(low, hn::Mul(x, y))));
    } else {
      return hn::Mul(a, b);
    }
  }
};

// Between +0 and -0 these two keep the left one. x86's instruction does just that, and also keeps a
// NaN on the left; Arm's does neither.
struct Maximum {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    if constexpr (!kIsFloat<V>) {
      return hn::Max(a, b);
    } else {
      return NanWhere(b, HWY_ARCH_X86 ? hn::Max(b, a) : hn::IfThenElse(hn::Gt(b, a), b, a));
    }
  }
};

struct Minimum {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    if constexpr (!kIsFloat<V>) {
      return hn::Min(a, b);
    } else {
      return NanWhere(b, HWY_ARCH_X86 ? hn::Min(b, a) : hn::IfThenElse(hn::Lt(b, a), b, a));
    }
  }
};

struct BitAnd {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    return hn::And(a, b);
  }
};

struct BitOr {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    return hn::Or(a, b);
  }
};

struct BitXor {
  template <class V>
  static HWY_INLINE V Apply(V a, V b) {
    return hn::Xor(a, b);
  }
};

// One vector of half-precision elements, widened to fp32.
template <class D>
struct Widened {
  hn::Vec<hn::Repartition<float, D>> first, second;
};

template <class Op, class V>
HWY_INLINE V Combine(V a, V b) {
  return Op::Apply(a, b);
}

template <class Op, class D>
HWY_INLINE Widened<D> Combine(Widened<D> a, Widened<D> b) {
  return {Op::Apply(a.first, b.first), Op::Apply(a.second, b.second)};
}

// ---- Formats
//
// Load turns the bytes of one vector of type D into values to compute with, and Finish turns them
// back. Which NaN an instruction gives depends on the CPU and on the order in which the compiler
// put the operands, so Finish makes every NaN the one with all bits set.

template <typename T>
struct Native {
  static constexpr size_t kSize = sizeof(T);

  template <class D>
  static HWY_INLINE hn::Vec<hn::Repartition<T, D>> Load(D d, const std::byte* from) {
    return hn::BitCast(hn::Repartition<T, D>(),
                       hn::LoadU(d, reinterpret_cast<const uint8_t*>(from)));
  }

  template <class D, class V>
  static HWY_INLINE hn::Vec<D> Finish(D d, V v) {
    if constexpr (kIsFloat<V>) v = NanWhere(v, v);
    return hn::BitCast(d, v);
  }
};

// bf16 is the top half of an fp32, so even and odd elements widen where they are, with no shuffle.
// Highway's own demotion truncates.
struct Bf16 {
  static constexpr size_t kSize = 2;

  template <class D>
  static HWY_INLINE Widened<D> Load(D d, const std::byte* from) {
    const hn::Repartition<float, D> df;
    const auto pairs = Native<uint32_t>::Load(d, from);
    const auto top = hn::Set(hn::Repartition<uint32_t, D>(), 0xFFFF0000);
    return {hn::BitCast(df, hn::ShiftLeft<16>(pairs)), hn::BitCast(df, hn::And(pairs, top))};
  }

  // Rounds in 16-bit lanes, which does both vectors at once.
  template <class D>
  static HWY_INLINE hn::Vec<D> Finish(D d, Widened<D> v) {
    const hn::Repartition<uint32_t, D> d32;
    const hn::Repartition<int16_t, D> d16;
    const auto even = hn::BitCast(d32, v.first), odd = hn::BitCast(d32, v.second);
    const auto kept =
        hn::OddEven(hn::BitCast(d16, odd), hn::BitCast(d16, hn::ShiftRight<16>(even)));
    const auto lost = hn::OddEven(hn::BitCast(d16, hn::ShiftLeft<16>(odd)), hn::BitCast(d16, even));
    // Up if what is lost is over 0x8000, or equal to it with `kept` odd. Exactly those values are
    // below -1 as signed numbers once 1 is taken off.
    const auto tie_broken = hn::Or(lost, hn::And(kept, hn::Set(d16, 1)));
    const auto up = hn::Lt(hn::Sub(tie_broken, hn::Set(d16, 1)), hn::Set(d16, -1));
    const auto nan = hn::Gt(hn::And(kept, hn::Set(d16, 0x7FFF)), hn::Set(d16, 0x7F80));
    const auto rounded = hn::Sub(kept, hn::VecFromMask(d16, up));
    return hn::BitCast(d, hn::Or(rounded, hn::VecFromMask(d16, nan)));
  }
};

#if HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64

struct Fp16 {
  static constexpr size_t kSize = 2;

  template <class D>
  static HWY_INLINE Widened<D> Load(D /*d*/, const std::byte* from) {
    const hn::Repartition<float, D> df;
    const hn::Rebind<hwy::float16_t, decltype(df)> dh;
    const auto* halves = reinterpret_cast<const hwy::float16_t*>(from);
    return {hn::PromoteTo(df, hn::LoadU(dh, halves)),
            hn::PromoteTo(df, hn::LoadU(dh, halves + hn::MaxLanes(dh)))};
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> Finish(D d, Widened<D> v) {
    const hn::Rebind<hwy::float16_t, hn::Repartition<float, D>> dh;
    const hn::Half<D> half;
    return hn::Combine(d, hn::BitCast(half, hn::DemoteTo(dh, NanWhere(v.second, v.second))),
                       hn::BitCast(half, hn::DemoteTo(dh, NanWhere(v.first, v.first))));
  }
};

#else

// With no instruction for fp16, Highway truncates and treats infinity and NaN as numbers.
struct Fp16 {
  static constexpr size_t kSize = 2;

  template <class D>
  static HWY_INLINE Widened<D> Load(D d, const std::byte* from) {
    const auto pairs = Native<int32_t>::Load(d, from);
    return {Widen(hn::ShiftLeft<16>(pairs)), Widen(pairs)};
  }

  template <class D>
  static HWY_INLINE hn::Vec<D> Finish(D d, Widened<D> v) {
    return hn::BitCast(d, hn::Or(Round(v.first), hn::ShiftLeft<16>(Round(v.second))));
  }

 private:
  using Ints = hn::Full128<int32_t>;
  using Floats = hn::Full128<float>;
  static constexpr int32_t kRebias = (127 - 15) << 23;

  static HWY_INLINE hn::Vec<Ints> Int(int32_t value) { return hn::Set(Ints(), value); }

  // From the top half of each lane.
  static HWY_INLINE hn::Vec<Floats> Widen(hn::Vec<Ints> top) {
    const auto magnitude = hn::And(hn::ShiftRight<16>(top), Int(0x7FFF));
    const auto subnormal = hn::Mul(hn::ConvertTo(Floats(), magnitude), hn::Set(Floats(), 0x1p-24F));
    auto bits = hn::Add(hn::ShiftLeft<13>(magnitude), Int(kRebias));
    bits = hn::IfThenElse(hn::Gt(magnitude, Int(0x7BFF)), hn::Or(bits, Int(0x7F800000)), bits);
    bits = hn::IfThenElse(hn::Lt(magnitude, Int(0x0400)), hn::BitCast(Ints(), subnormal), bits);
    return hn::BitCast(Floats(), hn::Or(bits, hn::And(top, Int(INT32_MIN))));
  }

  // To the bottom half of each lane.
  static HWY_INLINE hn::Vec<Ints> Round(hn::Vec<Floats> v) {
    const auto magnitude = hn::BitCast(Ints(), hn::Abs(v));
    // The last bit of 0.5 is worth fp16's smallest subnormal, so adding it does the rounding.
    const auto half = hn::Set(Floats(), 0.5F);
    const auto subnormal = hn::BitCast(Ints(), hn::Xor(hn::Add(hn::Abs(v), half), half));
    const auto odd = hn::And(hn::ShiftRight<13>(magnitude), Int(1));
    auto bits = hn::ShiftRight<13>(hn::Add(hn::Add(magnitude, Int(0xFFF - kRebias)), odd));
    bits = hn::IfThenElse(hn::Lt(magnitude, Int(kRebias + (1 << 23))), subnormal, bits);
    bits = hn::Min(bits, Int(0x7C00));
    bits = hn::Or(bits, hn::And(hn::ShiftRight<16>(hn::BitCast(Ints(), v)), Int(0x8000)));
    return hn::IfThenElse(hn::Gt(magnitude, Int(0x7F800000)), Int(0xFFFF), bits);
  }
};

#endif

}  // namespace hcclx::device::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
