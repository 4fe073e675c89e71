"""Arrays, memory, threads, progress, temporary files and the cache."""
