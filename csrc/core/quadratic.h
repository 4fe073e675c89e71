// Minimises a quadratic plus an L1 penalty: the whole of a Lasso, and one step of a multinomial
// fit.
#pragma once

#include "core/certificate.h"

namespace l1sel {

struct Quadratic {
  int size;               // a multiple of eight; padding is locked
  const double* hessian;  // (size, size)
  const double* cost;     // the penalty of each coordinate
  double* point;
  double* slope;  // the quadratic's gradient at `point`

  L1SEL_SHARED const double* row(int j) const { return hessian + int64_t(j) * size; }
};

// One cycle of coordinate descent, over all coordinates or those at zero. Returns how many moved.
// Each `seed` gives another order, and 0 the natural one. On correlated features, repeating one
// order converges several times more slowly.
template <class Lanes>
L1SEL_LANES int sweep(Lanes& lanes, const Quadratic& q, bool zeros_only, uint32_t seed = 0) {
  int moved = 0, period = 8;
  while (period < q.size) period *= 2;
  // An odd stride permutes the residues modulo a power of two.
  const uint32_t stride = seed * 2654435769u >> 12 | 1;
  const auto coordinate = [=](int t) { return int(t * stride & (period - 1)); };
  const auto can_move = [&](int t) {
    const int j = coordinate(t);
    return j < q.size && (q.point[j] == 0 ? fabs(q.slope[j]) > q.cost[j] : !zeros_only);
  };
  const int end = stride == 1 ? q.size : period;
  for (int t = -1; (t = lanes.find(t + 1, end, can_move)) < end;) {
    const int j = coordinate(t);
    const double old = q.point[j];
    const double* row = q.row(j);
    const double next = soft_threshold(old * row[j] - q.slope[j], q.cost[j]) / row[j];
    const double change = next - old;
    lanes.once([&] { q.point[j] = next; });
    lanes.each(q.size, [=, slope = q.slope](int i) { slope[i] += change * row[i]; });
    ++moved;
  }
  return moved;
}

struct ActiveSetShape {
  int rank;    // members, and rows of the basis
  int extent;  // no member lies at or past this coordinate
};

// The coordinates that are free to move, with the inverse of their Hessian. The inverse is kept as
// basis' basis, with rows orthonormal under the Hessian: unlike the inverse itself this is stable
// on nearly dependent features, and unlike a Cholesky factor it needs no serial back-substitution.
struct ActiveSet {
  ActiveSetShape shape;
  double damping;   // relative, on the Hessian's diagonal
  double* basis;    // (size, size)
  double* member;   // 1 or 0 for each coordinate
  double* scratch;  // (kScratch, size)

  static constexpr int kGroupSize = 4;  // coordinates added in one pass over the basis
  static constexpr int kScratch = kGroupSize + 3;

  L1SEL_SHARED Matrix matrix(int size, int first = 0) const {
    return {basis + int64_t(first) * size, shape.rank - first, shape.extent, size};
  }

  // out = inverse v on the active set, and 0 off it.
  template <class Lanes>
  L1SEL_LANES void solve(Lanes& lanes, int size, const double* v, double* out) const {
    lanes.template multiply<1>(matrix(size), &v, scratch);
    lanes.each(size, [=](int i) { out[i] = 0; });
    lanes.template combine<1>(matrix(size), scratch, out);
  }

  // Gram-Schmidt: all N against the old rows at once, then each against the new rows before it.
  template <int N, class Lanes>
  L1SEL_LANES void add(Lanes& lanes, const Quadratic& q, const int* js) {
    const int size = q.size, old = shape.rank;
    const double* rows[N];
    for (int i = 0; i < N; ++i) rows[i] = q.row(js[i]);
    double* first = basis + int64_t(old) * size;
    lanes.template multiply<N>(matrix(size), rows, scratch);
    lanes.each(N * size, [=](int i) { first[i] = 0; });
    lanes.template combine<N>(matrix(size), scratch, first);
    for (int i = 0; i < N; ++i) {
      double *new_row = first + i * size, *along = scratch + i * size;
      const auto square = [=](int r) { return along[r] * along[r]; };
      double explained = lanes.sum(old, square);
      lanes.template multiply<1>(matrix(size, old), rows + i, along);
      lanes.template combine<1>(matrix(size, old), along, new_row);
      explained += lanes.sum(i, square);
      const int j = js[i];
      // Rounding can make the pivot of a dependent feature negative. Its size bounds the new row.
      const double scale = 1 / sqrt(fabs(rows[i][j] - explained) + damping * rows[i][j]);
      lanes.each(shape.extent, [=](int t) { new_row[t] *= -scale; });
      lanes.once([&] { new_row[j] = scale, member[j] = 1; });
      shape = {shape.rank + 1, max_of(shape.extent, padded(j + 1))};
    }
    lanes.checkpoint();
  }

  // A Householder reflection gathers coordinate j into the last row, which is then dropped.
  template <class Lanes> L1SEL_LANES void remove(Lanes& lanes, int size, int j) {
    double *reflector = scratch, *image = scratch + size;
    const int last = shape.rank - 1;
    lanes.each(shape.rank, [&](int r) { reflector[r] = basis[int64_t(r) * size + j]; });
    const double norm =
        sqrt(lanes.sum(shape.rank, [=](int r) { return reflector[r] * reflector[r]; }));
    const double scale = 1 / (norm * (norm + fabs(reflector[last])));
    lanes.once([&] { reflector[last] += reflector[last] < 0 ? -norm : norm, member[j] = 0; });
    lanes.each(size, [=](int i) { image[i] = 0; });
    lanes.template combine<1>(matrix(size), reflector, image);
    shape.rank = last;
    lanes.each(last, [=](int r) { reflector[r] *= scale; });
    lanes.subtract_outer(matrix(size), basis, reflector, image);
    lanes.each(last, [&](int r) { basis[int64_t(r) * size + j] = 0; });
  }

  // Makes the members those coordinates that are nonzero or unpenalised.
  template <class Lanes> L1SEL_LANES void update_members(Lanes& lanes, const Quadratic& q) {
    const auto free = [&](int j) { return q.point[j] != 0 || q.cost[j] == 0; };
    const auto leaves = [&](int j) { return member[j] != 0 && !free(j); };
    const auto joins = [&](int j) { return member[j] == 0 && free(j); };
    for (int j = -1; (j = lanes.find(j + 1, shape.extent, leaves)) < shape.extent;)
      remove(lanes, q.size, j);
    int waiting[kGroupSize], count = 0;
    for (int j = -1; (j = lanes.find(j + 1, q.size, joins)) < q.size;) {
      waiting[count++] = j;
      if (count == kGroupSize) add<kGroupSize>(lanes, q, waiting), count = 0;
    }
    for (int i = 0; i < count; ++i) add<1>(lanes, q, waiting + i);
  }

  // The sum of the variance inflation factors of the coordinates without a penalty: how much less
  // the quadratic curves along a mixture of them than along each. It makes them all members.
  // `min_resolvable_curvature` is the relative curvature below which damping or rounding hides the
  // rest.
  template <class Lanes>
  L1SEL_LANES double inflation(Lanes& lanes, const Quadratic& q, double min_resolvable_curvature) {
    const auto joins = [&](int j) { return member[j] == 0 && q.cost[j] < kNoPenalty; };
    for (int j = -1; (j = lanes.find(j + 1, q.size, joins)) < q.size;) add<1>(lanes, q, &j);
    double* scale = scratch;
    lanes.each(q.size, [&](int j) { scale[j] = q.cost[j] < kNoPenalty ? q.row(j)[j] : 0; });
    double total = 0;
    for (int r = 0; r < shape.rank; ++r) {
      const double* row = matrix(q.size).row(r);
      total += lanes.sum(shape.extent, [=](int j) { return scale[j] * row[j] * row[j]; });
    }
    return total * min_resolvable_curvature < 0.03 ? total : kMaxInflation;
  }

  // Moves to the minimum over the present signs, dropping each coordinate that reaches zero.
  template <class Lanes> L1SEL_LANES void descend(Lanes& lanes, const Quadratic& q) {
    double *newton_step = scratch + kGroupSize * q.size, *residual = newton_step + q.size,
           *moved = residual + q.size;
    double* point = q.point;
    const double *cost = q.cost, *slope = q.slope;
    lanes.each(q.size, [=](int i) {
      residual[i] = slope[i] + cost[i] * sign(point[i]);
      moved[i] = 0;
    });
    // How many times over a full step would carry a coordinate to zero.
    const auto overshoot = [=](int i) {
      const double ratio = newton_step[i] / (point[i] == 0 ? 1 : point[i]);
      return cost[i] == 0 ? 0 : ratio;
    };
    for (double length = 0; length < 1;) {
      update_members(lanes, q);
      solve(lanes, q.size, residual, newton_step);
      const double worst = max_of(lanes.max(q.size, overshoot), 1.0);
      length = 1 / worst;
      lanes.each(q.size, [=](int i) {
        const double change = overshoot(i) >= worst ? -point[i] : -length * newton_step[i];
        point[i] += change;
        moved[i] += change;
        residual[i] *= 1 - length;
      });
    }
    lanes.template combine<1>(Matrix{q.hessian, shape.extent, q.size, q.size}, moved, q.slope);
  }

  // Coordinate descent lets coordinates in, and exact steps settle them however correlated they
  // are.
  template <class Lanes> L1SEL_LANES void minimise(Lanes& lanes, const Quadratic& q, int rounds) {
    do descend(lanes, q);
    while (rounds-- > 0 && sweep(lanes, q, true));
  }
};

}  // namespace l1sel
