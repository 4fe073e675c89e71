"""Models, data and assertions shared by test files and benchmarks."""
