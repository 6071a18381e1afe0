"""In-memory data: the text table, the relevance index, column roles and array storage."""
