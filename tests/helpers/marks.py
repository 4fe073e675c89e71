"""Marks that several test files share."""

import pytest

# The emulator is slow, and adds no coverage to a test that is not about our CUDA kernels.
not_emulated = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
