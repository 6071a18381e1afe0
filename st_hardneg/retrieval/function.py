"""The embedder for any function or object that encodes texts as vectors."""

from typing import Any

from st_hardneg.config.settings import Prompts
from st_hardneg.encoding.function_encoder import EmbedFunction, FunctionEncoder
from st_hardneg.retrieval.dense import DenseEmbedder

_NO_CACHE_KEY_WARNING = (
    "The embedder's vectors are not kept in cache_dir, since a change to a function cannot be detected. To keep them, "
    "set its attribute cache_key to a string that names its model and settings, such as embed.cache_key = 'v2-512'."
)


def _get_embed_functions(model: Any) -> tuple[EmbedFunction, EmbedFunction]:
    """Return the query and document functions of `model`, by the method names that embedding libraries use."""
    if hasattr(model, "encode_query") and hasattr(model, "encode_document"):
        return model.encode_query, model.encode_document
    if hasattr(model, "encode_queries") and hasattr(model, "encode_corpus"):
        return model.encode_queries, model.encode_corpus
    if hasattr(model, "embed_query") and hasattr(model, "embed_documents"):
        return lambda texts: [model.embed_query(text) for text in texts], model.embed_documents
    embed = getattr(model, "encode", None) or getattr(model, "embed", model)
    if not callable(embed) or isinstance(model, bytes | type):
        raise TypeError(
            f"A {type(model).__name__} cannot rank documents. Pass a SentenceTransformer, a SparseEncoder, a "
            "MultiVectorEncoder or the name of one, 'bm25', StoredVectors, or a function from texts to vectors."
        )
    return embed, embed


def create_function_embedder(model: Any, batch_size: int, prompts: Prompts) -> DenseEmbedder:
    """Wrap `model`. It ranks by cosine similarity unless it has a `similarity_fn_name` of 'dot'."""
    query_fn, document_fn = _get_embed_functions(model)
    is_cosine = getattr(model, "similarity_fn_name", None) != "dot"
    key = getattr(model, "cache_key", None)
    query_key, document_key = (f"query:{key}", f"document:{key}") if isinstance(key, str) else (None, None)
    warning = None if query_key else _NO_CACHE_KEY_WARNING
    queries = FunctionEncoder(query_fn, prompts.query_prompt or "", batch_size, is_cosine, query_key, warning)
    documents = FunctionEncoder(document_fn, prompts.corpus_prompt or "", batch_size, is_cosine, document_key)
    return DenseEmbedder((queries, documents))
