"""Benchmarks of the CPU solvers against SciPy, scikit-learn, skglm and FISTA."""
