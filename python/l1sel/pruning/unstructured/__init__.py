"""One-shot pruners that set single weights to zero."""
