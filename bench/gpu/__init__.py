"""The solvers, `select`, `repair` and `compress` on a GPU. `.ci/gpu` runs them all."""
