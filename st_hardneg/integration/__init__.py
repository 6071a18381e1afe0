"""Integration with the sentence-transformers trainer: the callback, the collator and checkpoints."""
