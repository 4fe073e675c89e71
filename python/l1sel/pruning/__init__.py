"""One-shot pruners, which turn one dense model into a pool of candidates."""
