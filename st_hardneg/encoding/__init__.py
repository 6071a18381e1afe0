"""Conversion of texts to embeddings: the tokenizer, the token cache and the encoders."""
