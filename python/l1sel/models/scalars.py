"""The types of attributes that need no copying, and that are compared by value."""

SCALAR_TYPES: frozenset[type] = frozenset([bool, int, float, str, type(None)])
