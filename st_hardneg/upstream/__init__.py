"""Undocumented names of sentence-transformers, transformers and torch. `tests/upstream` guards each one."""
