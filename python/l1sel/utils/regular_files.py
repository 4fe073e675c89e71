"""Reads the user's files without blocking on a named pipe."""

import json
import stat
from pathlib import Path
from typing import Any


def require_regular_file(path: Path) -> None:
    """Raise ValueError unless `path` is a regular file. The caller adds the file's name."""
    try:
        mode = path.stat().st_mode
    except OSError as error:
        raise ValueError(f"the file cannot be opened: {error.strerror}") from error
    if not stat.S_ISREG(mode):
        raise ValueError("the path is not a regular file")


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`. Raise ValueError for any other content."""
    try:
        require_regular_file(path)
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"{path.name} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path.name} holds no JSON object")
    return content
