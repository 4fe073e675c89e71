"""Validators for the arguments of the formulas. Each keyword names one argument."""

import math
from numbers import Real


def require_range(expected: str, low: float, high: float = math.inf, **values: float) -> None:
    for name, value in values.items():
        if not (isinstance(value, Real) and low <= value <= high and math.isfinite(value)):
            raise ValueError(f"{name} must be {expected}, not {value!r}")


def require_positive(**values: float) -> None:
    require_range("a finite number above 0", math.ulp(0), math.inf, **values)


def require_at_least(minimum: float, **values: float) -> None:
    require_range(f"a finite number, {minimum} or more", minimum, math.inf, **values)


def require_probability(**values: float) -> None:
    require_range("in (0, 1)", math.ulp(0), math.nextafter(1, 0), **values)


def require_count(minimum: int, **values: int) -> None:
    for name, value in values.items():
        if not (hasattr(value, "__index__") and value >= minimum):
            raise ValueError(f"{name} must be an integer, {minimum} or more, not {value!r}")
