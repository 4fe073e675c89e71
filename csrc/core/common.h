// Everything under core/ compiles for the host and the device, and knows nothing of Python.
//
// The maths is written against a `Lanes` type: the threads that share one problem. Every lane runs
// the same statements on the same scalars, and memory is written only inside these calls, which
// put a barrier before and after:
//
//   each(n, f), once(f)           f(i) for i < n, in any order; f() on one lane
//   sum(n, f), max(n, f)          reductions of f(i), known to every lane; max is at least 0
//   find(from, n, test)           the first i in [from, n) that passes, or n
//   compact(n, keep, put)         put(slot, i) for each kept i, in order; returns their number
//   multiply<N>(matrix, v, out)   out_i = matrix v[i] for i < N; out_i starts at i * matrix.stride
//   combine<N>(matrix, c, out)    out_i += matrix' c_i, with both laid out the same way
//   subtract_outer(matrix, its data, c, v)    matrix -= c v'
//   groups(n, f)                  f(lanes, i) for n independent parts, each on lanes of its own
//   checkpoint()                  where a long loop may be interrupted
//
// kSerialCost says how costly a chain of small dependent steps is beside bulk work, with a CPU
// as 1.
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef __CUDACC__
#define L1SEL_SHARED __host__ __device__ inline
#else
#define L1SEL_SHARED inline __attribute__((always_inline))
#endif

// For templates on Lanes. Each back end has its own Lanes type, hence its own copy. nvcc inlines
// every call, and the time of ptxas grows faster than a function's size, so large functions with
// several callers are marked as outlined.
#ifdef __CUDACC__
#define L1SEL_LANES __device__
#define L1SEL_LANES_OUTLINED __device__ __noinline__
#else
#define L1SEL_LANES
#define L1SEL_LANES_OUTLINED
#endif

namespace l1sel {

// The penalty of a weight that must stay zero. Finite, so that it times zero is zero.
constexpr double kLocked = 1e300;

// Written with ?: so that they serve scalars and SIMD vectors alike.
template <class T> L1SEL_SHARED T min_of(T a, T b) { return a < b ? a : b; }
template <class T> L1SEL_SHARED T max_of(T a, T b) { return a > b ? a : b; }
template <class T> L1SEL_SHARED T clamp(T x, T low, T high) { return min_of(max_of(x, low), high); }

L1SEL_SHARED double soft_threshold(double x, double threshold) {
  return x - clamp(x, -threshold, threshold);
}

L1SEL_SHARED double sign(double x) { return (x > 0 ? 1.0 : 0.0) - (x < 0 ? 1.0 : 0.0); }
L1SEL_SHARED int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Dense algebra runs on whole groups of eight doubles.
L1SEL_SHARED int padded(int n) { return (n + 7) & ~7; }

struct Matrix {
  const double* data;
  int rows, columns, stride;
  L1SEL_SHARED const double* row(int r) const { return data + int64_t(r) * stride; }
};

// Carves arrays out of one allocation. With a null base it only measures.
struct Arena {
  char* base;
  size_t used = 0;

  template <class T> L1SEL_SHARED T* take(int64_t count) {
    T* array = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += (count * sizeof(T) + 63) & ~size_t(63);
#ifdef __SANITIZE_ADDRESS__
    // Without a poisoned gap, running from one array into the next would go unseen.
    used += 64;
    if (base) ASAN_POISON_MEMORY_REGION(array + count, base + used - (char*)(array + count));
#endif
    return array;
  }
};

}  // namespace l1sel
