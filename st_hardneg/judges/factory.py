"""Construction of the judges that the settings request, in order of increasing cost."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from st_hardneg.config.settings import MinerSettings
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.judges.base import Judge
from st_hardneg.judges.calls import CallBudget
from st_hardneg.judges.function import FunctionJudge
from st_hardneg.judges.overlap import NearDuplicateJudge, OverlapJudge
from st_hardneg.judges.scorers import ModelJudge, ScoreCache, create_cross_encoder_scorer
from st_hardneg.judges.verdict_cache import VerdictCache
from st_hardneg.retrieval.factory import create_embedder

BUDGET_WARNING = "judge_budget is exhausted. Candidates without a cached verdict are now accepted unjudged."


def is_judge(value: Any) -> bool:
    """Return whether `value` is a `Judge` or a callable other than a torch module."""
    return isinstance(value, Judge) or (callable(value) and not hasattr(value, "forward"))


class UserJudges:
    """The user's judges and functions. Their cached verdicts and call budget have this object's lifetime."""

    def __init__(self, judges: Any, settings: MinerSettings, cache_dir: str | Path | None) -> None:
        self._settings, self._cache_directory = settings, None if cache_dir is None else Path(cache_dir)
        self._budget = CallBudget(settings.judge_budget or math.inf, BUDGET_WARNING)
        self._caches: dict[int, VerdictCache] = {}
        self._veto_judges = judges if isinstance(judges, Sequence) and not isinstance(judges, str) else [judges]
        for judge in self._veto_judges:
            if not is_judge(judge):
                raise TypeError(
                    "A judge is a function (query, positive, document) or an object with `name` and `vetoes`, but "
                    f"judges= contains a {type(judge).__name__}. Pass a model as guide= or cross_encoder=."
                )

    @property
    def names(self) -> list[str]:
        return [judge.name for judge in self.create_veto_judges(ExecutionContext())]

    def create_veto_judges(self, context: ExecutionContext) -> list[Judge]:
        return [self._to_judge(judge, self._budget, context) for judge in self._veto_judges]

    def create_calibration_judge(self, judge: Any, context: ExecutionContext) -> Judge:
        """Return `judge` as a `Judge` that `judge_budget` does not limit, since calibration has a separate budget."""
        return self._to_judge(judge, CallBudget(), context)

    def _to_judge(self, judge: Any, budget: CallBudget, context: ExecutionContext) -> Judge:
        if isinstance(judge, Judge):
            return judge
        cache = self._caches.setdefault(id(judge), VerdictCache(judge, self._cache_directory))
        return FunctionJudge(cache, budget, self._settings.judge_concurrency, context)


def build_judges(
    settings: MinerSettings, user_judges: UserJudges, labels: RelevanceIndex, context: ExecutionContext
) -> list[Judge]:
    """Return the judges that `settings` enables. `user_judges` come last, because their calls may be billed."""
    judges: list[Judge] = []
    if settings.veto_overlap:
        judges.append(OverlapJudge())
    if settings.near_duplicates:
        judges.append(NearDuplicateJudge(settings.near_duplicates))
    if settings.guide is not None:
        scorer = create_embedder(settings.guide, settings.batch_size).create_scorer(labels, context)
        judges.append(ModelJudge("guide", ScoreCache(scorer, context)))
    if (model := settings.cross_encoder) is not None:
        scorer = create_cross_encoder_scorer(model, "cross_encoder", labels, settings.batch_size, context)
        judges.append(ModelJudge("cross_encoder", scorer))
    return judges + user_judges.create_veto_judges(context)


def find_cross_encoder_judge(judges: Sequence[Judge]) -> ModelJudge | None:
    return next((judge for judge in judges if isinstance(judge, ModelJudge) and judge.name == "cross_encoder"), None)
