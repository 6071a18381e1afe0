"""Prediction of how training moved the vectors that a partial refresh does not re-encode."""

import torch
from torch import Tensor
from torch.nn.functional import normalize


class DriftRegressor:
    """Kernel ridge regression from an old vector to its displacement.

    The kernel has a linear term for global drift and a local term, since the texts of a topic move together. It is
    fitted jointly on `examples`, the (old, new) vectors of each role: 0 for queries and 1 for documents.
    """

    MAX_EXAMPLES = 2048  # per role; the fit takes cubic time
    SHARPNESS, RIDGE, CROSS_ROLE_DISCOUNT = 2.0, 0.03, 0.1

    def __init__(self, examples: list[tuple[Tensor, Tensor]], is_normalized: bool) -> None:
        strides = [-(-len(old) // self.MAX_EXAMPLES) for old, _ in examples]
        examples = [(old[::stride], new[::stride]) for (old, new), stride in zip(examples, strides, strict=True)]
        old, new = map(torch.cat, zip(*examples, strict=True))
        self._is_normalized, self._centroid = is_normalized, old.mean(0)
        self._points = normalize(old - self._centroid)
        self._roles = torch.cat([torch.full((len(vectors),), role) for role, (vectors, _) in enumerate(examples)])
        gram = torch.cat([self._compute_kernel(vectors, role) for role, (vectors, _) in enumerate(examples)])
        gram.diagonal().add_(self.RIDGE)
        self._weights = torch.cholesky_solve(new - old, torch.linalg.cholesky(gram))

    def _compute_kernel(self, vectors: Tensor, role: int) -> Tensor:
        cosines = normalize(vectors - self._centroid) @ self._points.T
        kernel = (cosines - 1).mul_(self.SHARPNESS).exp_().add_(cosines).add_(1)
        return kernel.mul_(1 - self.CROSS_ROLE_DISCOUNT * (self._roles != role))

    def __call__(self, vectors: Tensor, role: int) -> Tensor:
        moved = torch.cat([chunk + self._compute_kernel(chunk, role) @ self._weights for chunk in vectors.split(1024)])
        return normalize(moved) if self._is_normalized else moved
