"""Large mining jobs with the model's cost taken out: a "model" that looks vectors up or makes them on the spot."""

import time

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import InputModule
from torch.nn.functional import normalize

EMBEDDING_DIM = 384


def time_cpu(function, *args):
    """Return the result of `function` and its CPU time, summed over all threads."""
    started = time.process_time()
    return function(*args), time.process_time() - started


class SyntheticCorpus:
    """Text number n is a subject, plus a topic within it, plus noise of its own. Query n is near document n.

    With `noisy`, it is no nearer to that than to the other 50 documents of its topic.
    """

    def __init__(self, documents: int, noisy: bool = False) -> None:
        generator = torch.Generator().manual_seed(0)
        subjects = torch.randn(max(documents // 2000, 1), EMBEDDING_DIM, generator=generator)
        self.topics = torch.randn(max(documents // 50, 1), EMBEDDING_DIM, generator=generator)
        self.topics += subjects[torch.arange(len(self.topics)) % len(subjects)]
        self.noise = torch.randn(3, 4099, EMBEDDING_DIM, generator=generator)
        self.noisy = noisy

    def get_vectors(self, indices: torch.Tensor, queries: bool = False) -> torch.Tensor:
        noise = self.noise[0, indices % 4099] + self.noise[1, indices % 4093]
        if queries and self.noisy:
            noise = self.noise[2, indices % 4087]
        vectors = self.topics[indices * 7919 % 1_000_003 % len(self.topics)] + noise
        return normalize(vectors + 0.5 * self.noise[2, indices % 4091] if queries else vectors)


class _Tokens(InputModule):
    max_seq_length = 16

    def preprocess(self, inputs, **kwargs):
        return {"input_ids": torch.tensor([[hash(text)] for text in inputs])}

    def forward(self, features):
        raise NotImplementedError("LookupModel.encode needs no forward pass.")

    def get_embedding_dimension(self):
        return EMBEDDING_DIM

    def save(self, *args, **kwargs):
        raise NotImplementedError("A benchmark's model is not saved.")


class LookupModel(SentenceTransformer):
    """Counts the seconds spent in `encode`, for the benchmark to subtract."""

    def __init__(self, synthetic_corpus: SyntheticCorpus) -> None:
        super().__init__(modules=[_Tokens()], device="cpu")
        self.synthetic_corpus, self.seconds = synthetic_corpus, 0.0

    def encode(self, inputs, convert_to_tensor=False, **kwargs):
        vectors, seconds = time_cpu(self._get_vectors, inputs)
        self.seconds += seconds
        return vectors if convert_to_tensor else vectors.numpy()

    def _get_vectors(self, texts):
        indices = torch.tensor([int(text[1 : text.index(" ")]) for text in texts])
        return torch.cat(
            [self.synthetic_corpus.get_vectors(chunk, texts[0][0] == "q") for chunk in indices.split(8192)]
        )


def make_texts(prefix: str, indices: np.ndarray) -> pa.Array:
    suffix = " stands in for a text of about the length of a short sentence"
    return pc.binary_join_element_wise(prefix, pa.array(indices).cast(pa.string()), suffix, "")


def make_pairs(queries: int, documents: int) -> Dataset:
    indices = np.linspace(0, documents - 1, queries).astype(int)
    return Dataset(pa.table({"anchor": make_texts("q", indices), "positive": make_texts("d", indices)}))
