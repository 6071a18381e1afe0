"""Creation of an `Embedder` from any supported `model` argument."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder

from st_hardneg.config.settings import NO_PROMPTS, PromptedModel, Prompts, is_vector_mapping, parse_prompted_model
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.encoding.loading import load_model
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.encoding.prompts import InputFormat, get_default_formats
from st_hardneg.retrieval.base import Embedder
from st_hardneg.retrieval.bm25 import BM25Embedder
from st_hardneg.retrieval.dense import DenseEmbedder
from st_hardneg.retrieval.function import create_function_embedder
from st_hardneg.retrieval.multi_vector import MultiVectorEmbedder
from st_hardneg.retrieval.sparse import SparseEmbedder
from st_hardneg.retrieval.stored import StoredVectors
from st_hardneg.upstream.models import unwrap_compiled

EncoderModel: TypeAlias = SentenceTransformer | SparseEncoder | MultiVectorEncoder  # noqa: UP040 (for isinstance)
# A name, "bm25", a function from texts to vectors, a dict of vectors, or a dict of a model and its prompts.
type Model = EncoderModel | StoredVectors | str | Callable[[list[str]], Any] | Mapping[str, Any]


def create_embedder(model: Any, batch_size: int, prompts: Prompts = NO_PROMPTS) -> Embedder:
    model = parse_prompted_model(model)
    if isinstance(model, PromptedModel):
        return create_embedder(model.model, batch_size, model)
    if isinstance(model, str):
        model = BM25Embedder() if model == "bm25" else load_model(model)
    if isinstance(unwrap_compiled(model), CrossEncoder):
        raise TypeError(
            "A CrossEncoder scores pairs, but cannot search a corpus. Rank with 'bm25' or an embedding model, "
            "and pass the cross-encoder as cross_encoder= to veto, or as teacher= to score."
        )
    if isinstance(unwrap_compiled(model), EncoderModel):
        return create_model_embedder(model, get_default_formats(model, prompts), batch_size)

    model = StoredVectors(model, list(model.values())) if is_vector_mapping(model) else model
    for name in Prompts.model_fields:
        if getattr(prompts, name) and (name.endswith("name") or isinstance(model, Embedder)):
            raise ValueError(f"{name} requires a sentence-transformers model. Leave it out.")
    return model if isinstance(model, Embedder) else create_function_embedder(model, batch_size, prompts)


def create_model_embedder(
    model: Any, formats: tuple[InputFormat, InputFormat], batch_size: int, autocast: torch.dtype | None = None
) -> Embedder:
    if isinstance(unwrap_compiled(model), SentenceTransformer):
        return DenseEmbedder(DenseEncoder.create_pair(model, batch_size, formats, autocast))
    query, document = (ModelEncoder(model, format, batch_size, autocast) for format in formats)
    embedder_class = SparseEmbedder if isinstance(unwrap_compiled(model), SparseEncoder) else MultiVectorEmbedder
    return embedder_class((query, document))
