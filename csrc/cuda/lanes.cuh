// The device's Lanes (core/common.h): a block, or one warp of it.
#pragma once

#include <cuda/platform.cuh>

#include "core/common.h"

namespace l1sel::cuda {

constexpr int kWarps = kBlock / kWarp;

struct WarpResults {
  double values[kWarps];
};

struct alignas(16) Pair {
  double first, second;
};

L1SEL_DEVICE Pair pair_at(const double* address) { return *reinterpret_cast<const Pair*>(address); }

// use(r, columns j and j + 1 of row r) for each row.
template <class Use> L1SEL_DEVICE void for_each_row_pair(const Matrix& matrix, int j, Use use) {
  constexpr int kBatch = 12;
  for (int first = 0; first < matrix.rows; first += kBatch) {
    Pair loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      loaded[i] = pair_at(matrix.row(min_of(first + i, matrix.rows - 1)) + j);
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (first + i < matrix.rows) use(first + i, loaded[i]);
  }
}

struct Lanes {
  static constexpr int kSerialCost = 8;

  int rank, size;

  static L1SEL_DEVICE Lanes block() { return {thread_index(), kBlock}; }
  static L1SEL_DEVICE Lanes warp() { return {thread_index() % kWarp, kWarp}; }

  L1SEL_DEVICE void sync() const { size == kWarp ? sync_warp() : sync_block(); }

  template <class Body> L1SEL_DEVICE void each(int n, Body body) const {
    sync();
#pragma unroll 1  // a lane gets few items, and unrolling quadruples the code
    for (int i = rank; i < n; i += size) body(i);
    sync();
  }

  template <class Body> L1SEL_DEVICE void once(Body body) const {
    each(1, [&](int) { body(); });
  }

  template <class Term> L1SEL_DEVICE double sum(int n, Term term) const {
    return reduce(n, term, [](double a, double b) { return a + b; });
  }

  template <class Term> L1SEL_DEVICE double max(int n, Term term) const {
    return reduce(n, term, [](double a, double b) { return max_of(b, a); });
  }

  // Every warp searches by itself, so a block needs no barrier to agree.
  template <class Test> L1SEL_DEVICE int find(int from, int n, Test test) const {
    for (; from < n; from += kWarp) {
      const int i = from + rank % kWarp;
      if (const unsigned found = ballot(i < n && test(i))) return from + lowest_bit(found);
    }
    return n;
  }

  template <class Keep, class Put> L1SEL_DEVICE int compact(int n, Keep keep, Put put) const {
    // Each warp counts what its span keeps, and then writes it.
    const int span = int(ceil_div(n, size)) * kWarp, lane = rank % kWarp;
    const int begin = rank / kWarp * span, end = min_of(n, begin + span);
    int kept = 0, slot = 0;
#pragma unroll 8
    for (int i = begin + lane; i < end; i += kWarp) kept += keep(i);
    const int total = int(sum(size, [=](int) { return kept; }));
    if (size != kWarp)
      for (int w = 0; w < rank / kWarp; ++w) slot += int(block_shared<WarpResults>().values[w]);
    sync();
    for (int first = begin; first < end; first += 8 * kWarp) {
      bool mine[8];  // read before any is written, so that the loads overlap
#pragma unroll
      for (int at = 0; at < 8; ++at) mine[at] = keep(min_of(first + at * kWarp + lane, end - 1));
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const int i = first + at * kWarp + lane;
        const unsigned votes = ballot(mine[at] && i < end);
        if (mine[at] && i < end) put(slot + count_bits(votes & ((1u << lane) - 1)), i);
        slot += count_bits(votes);
      }
    }
    sync();
    return total;
  }

  // These three wait on memory, so each lane asks for a batch of pairs before it uses any.

  // Four lanes a row, which reads whole sectors with few shuffles.
  template <int N>
  L1SEL_DEVICE void multiply(const Matrix& matrix, const double* const* v, double* out) const {
    constexpr int kBatch = 8;
    sync();
    for (int first = 0; first < matrix.rows; first += size / 4) {
      const int r = first + rank / 4;
      const double* row = matrix.row(min_of(r, matrix.rows - 1));
      double sums[N] = {};
      for (int base = rank % 4 * 2; base < matrix.columns; base += 8 * kBatch) {
        Pair loaded[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i)
          loaded[i] = base + 8 * i < matrix.columns ? pair_at(row + base + 8 * i) : Pair{};
#pragma unroll
        for (int i = 0; i < kBatch * N; ++i) {
          const Pair other = pair_at(v[i % N] + min_of(base + 8 * (i / N), matrix.columns - 2));
          sums[i % N] += loaded[i / N].first * other.first + loaded[i / N].second * other.second;
        }
      }
      for (int n = 0; n < N; ++n) {
        sums[n] += shuffle_xor(sums[n], 1);
        sums[n] += shuffle_xor(sums[n], 2);
        if (r < matrix.rows && rank % 4 == 0) out[n * matrix.stride + r] = sums[n];
      }
    }
    sync();
  }

  template <int N>
  L1SEL_DEVICE void combine(const Matrix& matrix, const double* by, double* out) const {
    each(matrix.columns / 2, [&](int j) {
      Pair sums[N];
      for (int n = 0; n < N; ++n) sums[n] = pair_at(out + n * matrix.stride + 2 * j);
      for_each_row_pair(matrix, 2 * j, [&](int r, Pair value) {
        for (int n = 0; n < N; ++n) {
          const double c = by[n * matrix.stride + r];
          sums[n] = {sums[n].first + c * value.first, sums[n].second + c * value.second};
        }
      });
      for (int n = 0; n < N; ++n)
        *reinterpret_cast<Pair*>(out + n * matrix.stride + 2 * j) = sums[n];
    });
  }

  L1SEL_DEVICE void subtract_outer(const Matrix& matrix, double* data, const double* by,
                                   const double* v) const {
    each(matrix.columns / 2, [&](int j) {
      const Pair across = pair_at(v + 2 * j);
      for_each_row_pair(matrix, 2 * j, [&](int r, Pair value) {
        *reinterpret_cast<Pair*>(data + int64_t(r) * matrix.stride + 2 * j) = {
            value.first - by[r] * across.first, value.second - by[r] * across.second};
      });
    });
  }

  // A warp each; a lone group gets all the lanes.
  template <class Body> L1SEL_DEVICE void groups(int n, Body body) const {
    Lanes group = n == 1 ? *this : warp();
    sync();
    for (int i = rank / group.size; i < n; i += size / group.size) body(group, i);
    sync();
  }

  L1SEL_DEVICE void checkpoint() const {}

 private:
  template <class Term, class Join> L1SEL_DEVICE double reduce(int n, Term term, Join join) const {
    double result = 0;
#pragma unroll 1
    for (int i = rank; i < n; i += size) result = join(result, term(i));
    for (int by = kWarp / 2; by > 0; by /= 2) result = join(result, shuffle_xor(result, by));
    if (size == kWarp) return result;
    double* results = block_shared<WarpResults>().values;
    sync_block();
    if (rank % kWarp == 0) results[rank / kWarp] = result;
    sync_block();
    result = 0;
    for (int w = 0; w < kWarps; ++w) result = join(result, results[w]);
    return result;
  }
};

// The blocks that share one problem's rows. The first also runs the solver's logic.
struct Team {
  int rank, size;
  unsigned* arrivals;
  double* partials;  // room for one tile of products from each block

  L1SEL_DEVICE bool is_leader() const { return rank == 0; }
  L1SEL_DEVICE Team single() const { return {0, 1, nullptr, nullptr}; }

  L1SEL_DEVICE void sync() const {
    sync_block();
    if (size == 1) return;
    if (thread_index() == 0) {
      fence();
      wait_for(arrivals, (fetch_add(arrivals, 1u) / size + 1) * size);
      fence();
    }
    sync_block();
  }

  // body(i) for i < n on all threads, and then a barrier.
  template <class Body> L1SEL_DEVICE void each(int64_t n, Body body) const {
#pragma unroll 1
    for (int64_t i = rank * kBlock + thread_index(); i < n; i += size * kBlock) body(i);
    sync();
  }
};

}  // namespace l1sel::cuda
