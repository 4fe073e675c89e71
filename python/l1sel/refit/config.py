"""The options of the refit stage."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RefitConfig:
    """Each field is the option of `select` with that name. All are part of the cache's key."""

    method: str
    penalty: float | None
    pull: float | None
    group: bool
    max_nonzero: int | None
    regrow: bool
