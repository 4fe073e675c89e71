"""A progress bar for each epoch of a long run."""

import sys
import time
from typing import Any


class Progress:
    """Counts candidate-rows. If `show` is None, a terminal or notebook gets bars after 1 s."""

    def __init__(self, show: bool | None) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self.show = (is_terminal or "ipykernel" in sys.modules) if show is None else show
        self.visible_from = time.monotonic() + (0 if show else 1)
        self.row_count = self.epoch = 0
        self.title = ""
        self.bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def begin_epoch(self, survivor_count: int) -> None:
        self.epoch += 1
        self.title = f"epoch {self.epoch}, {survivor_count:,} left"

    def start_bar(self, row_count: int) -> None:
        self.__exit__()
        if self.show:
            from tqdm import tqdm

            self.bar = tqdm(
                desc=self.title,
                total=row_count,
                unit="row",
                unit_scale=True,
                leave=False,
                delay=max(0, self.visible_from - time.monotonic()),
            )

    def add_rows(self, row_count: int) -> None:
        self.row_count += row_count
        self.skip_rows(row_count)

    def skip_rows(self, row_count: int) -> None:
        """Advance the bar without counting forward passes."""
        if self.bar is not None:
            self.bar.update(row_count)
