"""Moves a set of files into a directory: all of them, or none."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_STAGING_PREFIX = ".l1sel-"


def require_writable(directory: Path) -> None:
    ancestors = (directory, *directory.absolute().parents)
    nearest = next(path for path in ancestors if os.path.lexists(path))
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot write to {directory}: {nearest} is not a folder")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot write to {directory}: permission denied")


@contextlib.contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a hidden subdirectory of `directory`, and remove those that killed processes left."""
    directory.mkdir(parents=True, exist_ok=True)
    with _lock_directory(directory) as locked:
        for stale in directory.glob(f"{_STAGING_PREFIX}{'?' * 8}") if locked else ():
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as temporary:
            yield Path(temporary)


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files under `directory`."""
    files = filter(Path.is_file, directory.rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in files)


def publish_files(staged: Path, directory: Path, names: list[str]) -> None:
    """Move `names` from `staged` to `directory`. A failure before the last move is rolled back."""
    for name in names:
        with (staged / name).open("r+b") as file:
            os.fsync(file.fileno())
    *others, last = names
    backups = {
        name: staged / f"backup-{index}"
        for index, name in enumerate(others)
        if (directory / name).exists()
    }
    for name, backup in backups.items():
        shutil.copy2(directory / name, backup)
    try:
        for name in names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staged / name, directory / name)
    finally:
        moved = [name for name in others if not (staged / name).exists()]
        for name in moved if (staged / last).exists() else []:
            if name in backups:
                os.replace(backups[name], directory / name)
            else:
                remove_file(directory, name)


def remove_file(directory: Path, name: str) -> None:
    """Remove `directory / name`, and the subdirectories that this leaves empty."""
    (directory / name).unlink()
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (directory / parent).rmdir()


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[bool]:
    """Wait for other writers. Yield False on a file system that cannot lock directories."""
    with contextlib.ExitStack() as stack:
        locked = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                stack.callback(os.close, handle := os.open(directory, os.O_RDONLY))
                fcntl.flock(handle, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)  # a fork may share the handle
                locked = True
        yield locked
