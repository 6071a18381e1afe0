"""Implementations of the forward pass. The `EncoderBackend` contract is in `base`."""
