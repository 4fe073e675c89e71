// Vectors as wide as the instruction set that this file is compiled for, through the vector
// extensions of GCC and Clang. L1SEL_ISA names a namespace for each set, so that no two get mixed.
#pragma once

#include <string.h>

#include <utility>

#include "core/common.h"

namespace l1sel::cpu::L1SEL_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T> constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N> struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kLanes<T>> using Vec = typename VectorOf<T, N>::type;

template <class V> constexpr int kLength = sizeof(V) / sizeof(V{}[0]);

template <class T, int N = kLanes<T>> L1SEL_SHARED Vec<T, N> load(const T* from) {
  Vec<T, N> v;
  memcpy(&v, from, sizeof v);
  return v;
}
template <class T, class V> L1SEL_SHARED void store(T* to, V v) { memcpy(to, &v, sizeof v); }
template <class T> L1SEL_SHARED Vec<T> splat(T x) { return x - Vec<T>{}; }

template <class To, class From> L1SEL_SHARED To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Lane i of the result is lane Pick::at(i, length) of a followed by b.
template <class Pick, class V, int... I>
L1SEL_SHARED V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(I, sizeof...(I))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::at(I, sizeof...(I))...});
#endif
}
template <class Pick, class V> L1SEL_SHARED V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLength<V>>{});
}

template <int Half> struct Interleave {
  static constexpr int at(int i, int n) { return Half * n / 2 + i / 2 + i % 2 * n; }
};
template <int By> struct Rotate {
  static constexpr int at(int i, int n) { return (i + By) % n; }
};

// Adds the two halves of each; a's sums land in the even lanes and b's in the odd.
template <class V> L1SEL_SHARED V fold(V a, V b) {
  return shuffle<Interleave<0>>(a, b) + shuffle<Interleave<1>>(a, b);
}

// Adds lanes that are a multiple of Keep apart.
template <int Keep, int By, class V> L1SEL_SHARED V fold_to(V v) {
  if constexpr (By < Keep)
    return v;
  else
    return fold_to<Keep, By / 2>(v + shuffle<Rotate<By>>(v, v));
}

template <class V> L1SEL_SHARED auto total(V v) { return fold_to<1, kLength<V> / 2>(v)[0]; }

// The totals of four vectors, for less than four times the work.
template <class V> L1SEL_SHARED Vec<double, 4> totals(V a, V b, V c, V d) {
  if constexpr (kLength<V> < 4) {
    return Vec<double, 4>{total(a), total(b), total(c), total(d)};
  } else {
    const V v = fold_to<4, kLength<V> / 2>(fold(fold(a, c), fold(b, d)));
    return Vec<double, 4>{v[0], v[1], v[2], v[3]};
  }
}

// Bit i is set if lane i is positive.
template <class V> L1SEL_SHARED unsigned positive_lanes(V v) {
  decltype(v > 0) bits;
  for (int i = 0; i < kLength<V>; ++i) bits[i] = 1 << i;
  return unsigned(total(bits & (v > 0)));
}

template <class V, int N> L1SEL_SHARED void transpose(V (&rows)[N]) {
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    V mixed[N];
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      mixed[2 * i] = shuffle<Interleave<0>>(rows[i], rows[i + N / 2]);
      mixed[2 * i + 1] = shuffle<Interleave<1>>(rows[i], rows[i + N / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < N; ++i) rows[i] = mixed[i];
  }
}

// exp and log1p to within a few units in the last place, on the ranges that the softmax needs.
template <class T> struct VectorMath {
  using V = Vec<T>;
  using Bits = decltype(V{} < V{});
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = kSingle ? 23 : 52;
  static constexpr T kRounder = T(3) * T(int64_t(1) << (kMantissa - 1));  // adding it rounds
  static constexpr double kLog2 = 0.6931471805599453094;

  // For x <= 0. Stops short of zero, so that neither it nor its square is subnormal.
  static L1SEL_SHARED V exp(V x) {
    x = max_of(x, splat<T>(kSingle ? -40 : -300));
    const V rounded = x * T(1 / kLog2) + kRounder, power = rounded - kRounder;
    constexpr double kHigh = 0.693145751953125;  // few bits, so that its multiples are exact
    const V r = x - power * T(kHigh) - power * T(1.428606820309417232e-6);
    constexpr int kDegree = kSingle ? 6 : 12;
    double coefficient = 1;
#pragma GCC unroll 12
    for (int i = 2; i <= kDegree; ++i) coefficient /= i;
    V series = splat(T(coefficient));
#pragma GCC unroll 12
    for (int i = kDegree; i > 0; --i) series = series * r + T(coefficient *= i);
    return bits_as<V>(bits_as<Bits>(series) + (bits_as<Bits>(rounded) << kMantissa));
  }

  // For x > -1/4: log(1 + x) = e log 2 + 2 atanh(z), with (1 + x) / 2^e near one.
  static L1SEL_SHARED V log1p(V x) {
    const Bits whole = bits_as<Bits>(1 + x);
    const Bits e = (whole - bits_as<Bits>(splat(T(0.70710678)))) >> kMantissa;
    const V near = e == 0 ? x : bits_as<V>(whole - (e << kMantissa)) - 1;
    const V z = near / (near + 2), square = z * z;
    V series{};
#pragma GCC unroll 11
    for (int i = kSingle ? 9 : 21; i > 0; i -= 2) series = series * square + T(2.0 / i);
    const V exponent = bits_as<V>(e + bits_as<Bits>(splat(kRounder))) - kRounder;
    return exponent * T(kLog2) + z * series;
  }
};

}  // namespace l1sel::cpu::L1SEL_ISA
