"""The race: its schedule, its elimination rule, and the evaluation of candidates."""
