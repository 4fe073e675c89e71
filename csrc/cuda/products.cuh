// Sums over rows of products of columns: Gram matrices, gradients, moments and Hessians.
#pragma once

#include "core/panels.h"
#include "cuda/lanes.cuh"

namespace l1sel::cuda {

// One column of four adjacent rows.
template <class Real> struct alignas(16) Quad {
  Real row[4];
};

constexpr int largest_side(bool triangle) {
  int side = 1;
  while ((side + 1) * (side + 2 - !triangle) <= kBlock * (1 + triangle)) ++side;
  return 4 * side;
}

// Each thread sums 4 x 4 products, so these many columns make a block's tile.
constexpr int kSquareSide = largest_side(false), kTriangleSide = largest_side(true);
constexpr int kStagedColumns = 2 * kSquareSide + 16;
constexpr int kTileSums = 16 * kBlock;

// The odd stride keeps the same rows of neighbouring columns in different banks.
constexpr int kStagedBytes = 256, kStagedStride = kStagedBytes + 16;

union Stage {
  // The spare room lets a head of 64 features be worked on in here.
  alignas(16) char columns[(kStagedColumns + 20) * kStagedStride];
  double sums[kTileSums];
};

// One block's part of the output: columns [a, a + 4 height) by [b, b + 4 width). Thread cell (i, j)
// holds columns a + i + r height by b + j + c width, so that neighbours read neighbouring columns.
struct Tile {
  int a, b, height, width;
  bool diagonal;  // of a symmetric product: the cells with j <= i cover every pair

  L1SEL_DEVICE int cells() const { return diagonal ? height * (height + 1) / 2 : height * width; }

  L1SEL_DEVICE void locate(int cell, int& i, int& j) const {
    i = diagonal ? int((sqrtf(8.0f * cell + 1.5f) - 1) / 2) : cell / width;
    j = cell - (diagonal ? i * (i + 1) / 2 : i * width);
  }
};

struct Tiling {
  int height, width, down, across;
  bool symmetric;

  L1SEL_DEVICE Tiling(int a_count, int b_count, bool same) : symmetric(same) {
    down = symmetric && a_count <= kTriangleSide ? 1 : int(ceil_div(a_count, kSquareSide));
    height = int(ceil_div(a_count, 4 * down));
    const int widest = min_of(kBlock / height, kStagedColumns / 4 - height);
    across = symmetric ? down : int(ceil_div(b_count, 4 * widest));
    width = int(ceil_div(b_count, 4 * across));
  }

  L1SEL_DEVICE int count() const { return symmetric ? down * (down + 1) / 2 : down * across; }

  L1SEL_DEVICE Tile tile(int index) const {
    int i, j;
    Tile{0, 0, down, across, symmetric}.locate(index, i, j);
    return {4 * height * i, 4 * width * j, height, width, symmetric && i == j};
  }
};

template <class Real> constexpr int kStagedQuads = kStagedBytes / sizeof(Quad<Real>);

template <class Real> L1SEL_DEVICE Quad<Real>& staged(char* side, int column, int quad) {
  return reinterpret_cast<Quad<Real>*>(side + column * kStagedStride)[quad];
}

// An operand of products() has a `count` of columns, and stage(first, columns, row, to) copies some
// to shared memory. What it writes for columns past `count` is never used.
//
// This one takes them from quad(column, row), which gives zeros past the last row. That should not
// branch, or its loads cannot overlap.
template <class Real, class Read> struct Columns {
  int count;
  Read quad;

  L1SEL_DEVICE void stage(int first, int columns, int64_t row, char* to) const {
    constexpr int kQuads = kStagedQuads<Real>, kInFlight = 5;
    const int items = min_of(columns, count - first) * kQuads;
    for (int base = thread_index(); base < items; base += kInFlight * kBlock) {
      Quad<Real> loaded[kInFlight];
#pragma unroll
      for (int n = 0; n < kInFlight; ++n) {
        const unsigned item = base + n * kBlock < items ? base + n * kBlock : base;
        loaded[n] = quad(first + int(item / kQuads), row + 4 * (item % kQuads));
      }
#pragma unroll
      for (int n = 0; n < kInFlight; ++n)
        if (const unsigned item = base + n * kBlock; item < unsigned(items))
          staged<Real>(to, item / kQuads, item % kQuads) = loaded[n];
    }
  }
};

template <class Real, class Read> L1SEL_DEVICE Columns<Real, Read> columns(int count, Read quad) {
  return {count, quad};
}

// An operand that is stored as it is needed. Its copies need no registers, so all are in flight at
// once.
template <class Real> struct Stored {
  Panels<Real> panels;
  int count;

  L1SEL_DEVICE void stage(int first, int columns, int64_t row, char* to) const {
    constexpr int kPieces = kStagedBytes / 16;
    const char* from = reinterpret_cast<const char*>(&panels.at(row, first));
    for (unsigned item = thread_index(); item < unsigned(min_of(columns, count - first) * kPieces);
         item += kBlock)
      start_copy(to + item / kPieces * kStagedStride + item % kPieces * 16,
                 from + item / kPieces * (kPanel * sizeof(Real)) + item % kPieces * 16);
  }
};

// One thread's 4 x 4 sums of a tile. With few cells, several threads share the rows of each.
template <class Real> struct CellSums {
  Tile tile;
  int i, j, slice, slices;
  double totals[16] = {};

  L1SEL_DEVICE explicit CellSums(const Tile& of) : tile(of) {
    slice = thread_index() / tile.cells();
    slices = min_of(kBlock / tile.cells(), +kStagedQuads<Real>);
    tile.locate(thread_index() % tile.cells(), i, j);
  }

  L1SEL_DEVICE void add(char* left, char* right) {
    if (slice >= slices) return;
    Real sums[16] = {};
    for (int quad = slice; quad < kStagedQuads<Real>; quad += slices) {
      Quad<Real> p[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) p[r] = staged<Real>(left, i + r * tile.height, quad);
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const Quad<Real> q = staged<Real>(right, j + c * tile.width, quad);
#pragma unroll
        for (int n = 0; n < 16; ++n) sums[n % 4 * 4 + c] += p[n % 4].row[n / 4] * q.row[n / 4];
      }
    }
#pragma unroll
    for (int n = 0; n < 16; ++n) totals[n] += sums[n];
  }

  // Leaves sum (r, c) of each cell in Stage::sums[(4 r + c) * kBlock + cell].
  L1SEL_DEVICE void finish() {
    double* all = block_shared<Stage>().sums;
    const int cells = tile.cells();
    sync_block();
#pragma unroll
    for (int n = 0; n < 16; ++n) all[n * kBlock + thread_index()] = totals[n];
    sync_block();
    for (int item = thread_index(); item < 16 * cells; item += kBlock) {
      double* sum = all + item / cells * kBlock + item % cells;
      for (int other = 1; other < slices; ++other) *sum += sum[other * cells];
    }
    sync_block();
  }
};

// Emits the pair of columns that one of a tile's sums belongs to, if there is one.
template <class Emit, class Value>
L1SEL_DEVICE void emit_sums(const Tile& tile, int item, int a_count, int b_count, bool symmetric,
                            Emit emit, Value value) {
  const int n = item / kBlock, cell = item % kBlock;
  if (cell >= tile.cells()) return;
  int i, j;
  tile.locate(cell, i, j);
  const int p = tile.a + i + n / 4 * tile.height, q = tile.b + j + n % 4 * tile.width;
  if (p >= a_count || q >= b_count || (tile.diagonal && i == j && q > p)) return;
  emit(symmetric ? max_of(p, q) : p, symmetric ? min_of(p, q) : q, value());
}

// Emits a finished tile; or, if its rows were split, leaves it for gather().
template <class Emit>
L1SEL_DEVICE void emit_or_store_partials(const Team& team, const Tile& tile, int task, int splits,
                                         int a_count, int b_count, bool symmetric, Emit emit) {
  const double* sums = block_shared<Stage>().sums;
  for (int item = thread_index(); item < kTileSums; item += kBlock) {
    if (splits == 1)
      emit_sums(tile, item, a_count, b_count, symmetric, emit, [&] { return sums[item]; });
    else if (item % kBlock < tile.cells())
      team.partials[int64_t(task) * kTileSums + item] = sums[item];
  }
}

// Adds the splits in a fixed order, so that every run gives the same bits.
template <class TileAt, class Emit>
L1SEL_DEVICE void gather(const Team& team, int tiles, int splits, TileAt tile_at, int a_count,
                         int b_count, bool symmetric, Emit emit) {
  team.each(int64_t(tiles) * kTileSums, [&](int64_t index) {
    const int tile = int(index / kTileSums), item = int(index % kTileSums);
    emit_sums(tile_at(tile), item, a_count, b_count, symmetric, emit, [&] {
      double total = 0;
#pragma unroll 16
      for (int split = 0; split < splits; ++split)
        total += team.partials[(int64_t(tile) * splits + split) * kTileSums + item];
      return total;
    });
  });
}

// emit(i, j, sum over rows of a_i b_j), once for each pair; if `symmetric`, b is a and j <= i.
// Blocks take whole tiles while there are enough, and else split the rows. Ends with a barrier.
template <class Real, class A, class B, class Emit>
L1SEL_DEVICE void products(const Team& team, const A& a, const B& b, bool symmetric, int64_t rows,
                           Emit emit) {
  constexpr int kRows = 4 * kStagedQuads<Real>;
  const Tiling tiling(a.count, b.count, symmetric);
  const int64_t stages = ceil_div(rows, kRows);
  const int tiles = tiling.count(),
            splits = int(clamp<int64_t>(team.size / tiles, 1, max_of<int64_t>(stages, 1)));
  for (int task = team.rank; task < tiles * splits; task += team.size) {
    const Tile tile = tiling.tile(task / splits);
    char* left = block_shared<Stage>().columns;
    char* right = tile.diagonal ? left : left + 4 * tile.height * kStagedStride;
    CellSums<Real> sums(tile);
    const int64_t end = stages * (task % splits + 1) / splits * kRows;
    for (int64_t row = stages * (task % splits) / splits * kRows; row < end; row += kRows) {
      sync_block();
      a.stage(tile.a, 4 * tile.height, row, left);
      if (!tile.diagonal) b.stage(tile.b, 4 * tile.width, row, right);
      finish_copies();
      sync_block();
      sums.add(left, right);
    }
    sums.finish();
    emit_or_store_partials(team, tile, task, splits, a.count, b.count, symmetric, emit);
  }
  team.sync();
  if (splits > 1)
    gather(
        team, tiles, splits, [&](int index) { return tiling.tile(index); }, a.count, b.count,
        symmetric, emit);
}

}  // namespace l1sel::cuda
