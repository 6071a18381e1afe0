"""Creation of one retriever from the `proposers` setting."""

from functools import cached_property

from st_hardneg.config.settings import MinerSettings
from st_hardneg.corpus.relevance import RelevanceIndex
from st_hardneg.encoding.context import ExecutionContext
from st_hardneg.retrieval.base import Embedder, Retriever
from st_hardneg.retrieval.bm25 import BM25Embedder
from st_hardneg.retrieval.factory import create_embedder
from st_hardneg.retrieval.fusion import FusedRetriever


def is_model_proposer(proposer: object) -> bool:
    return isinstance(proposer, str) and proposer == "model"


class Proposers:
    """Holds the frozen proposers, whose indexes are built once, on first use.

    Scores and suspects come from the model if it is a proposer, and else from the first other proposer. BM25 has the
    lowest priority, even below a model that is not a proposer.
    """

    def __init__(
        self, labels: RelevanceIndex, settings: MinerSettings, context: ExecutionContext, has_model: bool
    ) -> None:
        self._labels, self._engine, self._context = labels, settings.engine, context
        frozen = [proposer for proposer in settings.proposers if not is_model_proposer(proposer)]
        embedders = [create_embedder(proposer, settings.batch_size) for proposer in frozen]
        self._embedders = sorted(embedders, key=lambda embedder: isinstance(embedder, BM25Embedder))
        self._includes_model = len(frozen) < len(settings.proposers)
        self.needs_model = self._includes_model or (has_model and isinstance(self._embedders[0], BM25Embedder))

    def get_scoring_embedder(self, model: Embedder | None) -> Embedder:
        return model if model is not None and self.needs_model else self._embedders[0]

    @cached_property
    def _frozen_retrievers(self) -> list[Retriever]:
        return [embedder.create_retriever(self._labels, self._context, self._engine) for embedder in self._embedders]

    def create_retriever(self, model_retriever: Retriever | None) -> Retriever:
        """Return all proposers as one retriever. `model_retriever` is None unless `needs_model`."""
        scorer = model_retriever or self._frozen_retrievers[0]
        rankers = [scorer, *self._frozen_retrievers] if self._includes_model else self._frozen_retrievers
        return scorer if rankers == [scorer] else FusedRetriever(rankers, scorer)
