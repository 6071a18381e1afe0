"""A user's function as a judge. Calls may be billed, so every verdict is cached."""

from dataclasses import dataclass

import numpy as np

from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.judges.base import Candidates
from st_hardneg.judges.calls import CallBudget
from st_hardneg.judges.overlap import compute_jaccard
from st_hardneg.judges.verdict_cache import VerdictCache

MAX_COMPARED_CHARS = 2000  # per text; bounds the cost of selecting the positive most similar to a document


@dataclass(frozen=True)
class FunctionJudge:
    """Calls `function(query, positive, document)` once per candidate, with the document's most similar positive."""

    cache: VerdictCache
    budget: CallBudget
    concurrency: int
    context: ExecutionContext

    @property
    def name(self) -> str:
        return self.cache.name

    def vetoes(self, candidates: Candidates) -> np.ndarray:
        """Judge `candidates` on rank 0 and broadcast the verdicts, so all ranks agree and each call is billed once."""
        processes = self.context.processes
        return processes.gather(self._get_verdicts(candidates) if processes.rank == 0 else np.empty(0, bool))[0]

    def _get_verdicts(self, candidates: Candidates) -> np.ndarray:
        """Return the verdicts, masked where the function gave none or the budget denied the call."""
        positives = list(map(_select_most_similar, candidates.positives, candidates.documents))
        columns = candidates.queries, positives, candidates.documents
        keys, function = self.cache.compute_keys(*columns), self.cache.cached_function
        calls = dict(zip(keys, zip(*columns, strict=True), strict=True))
        function.run_missing_calls(calls, self.budget, self.concurrency, self.context)
        verdicts = [function.results.get(key, False) for key in keys]
        return np.ma.masked_array(verdicts, [key not in function.results for key in keys], bool)


def _select_most_similar(positives: list[str], document: str) -> str:
    if len(positives) == 1:
        return positives[0]
    return max(positives, key=lambda text: compute_jaccard(text[:MAX_COMPARED_CHARS], document[:MAX_COMPARED_CHARS]))
