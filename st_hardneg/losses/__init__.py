"""The denoised losses, their masks and their estimators."""
