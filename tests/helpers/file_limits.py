"""A context manager that simulates a full disk."""

import resource
import signal
from contextlib import contextmanager


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` of a file fail."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, handler)
