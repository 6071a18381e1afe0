"""The speed benchmark's models and texts: published shapes with random weights, and generated passages."""

import tempfile
import zlib
from functools import partial

import numpy as np
import torch
import transformers
from common import to_pairs
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import modeling_flash_attention_utils
from transformers.modeling_layers import GradientCheckpointingLayer

MEDIAN_WORD_COUNTS = {"short": 11, "passages": 90}
CONFIGS = {
    "MiniLM": partial(transformers.BertConfig, hidden_size=384, intermediate_size=1536, num_hidden_layers=6),
    "BERT-base": transformers.BertConfig,
    "ModernBERT-base": transformers.ModernBertConfig,
    "Qwen3-0.6B": partial(
        transformers.Qwen3Config,
        vocab_size=151669,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
    ),
}


def generate_texts(tokenizer, text_type, query_count, document_count):
    """Return pairs and their corpus. Lengths are log-normal, and half of a document's words are its topic's."""
    rng = np.random.default_rng(0)
    words = np.array(sorted(word for word in tokenizer.get_vocab() if word.isalpha() and word.isascii()), object)
    topics = rng.integers(len(words), size=(max(document_count // 8, 1), 20))
    lengths = rng.lognormal(np.log(MEDIAN_WORD_COUNTS[text_type]), 0.6, document_count).astype(int).clip(min=4)
    from_topic = topics[
        np.repeat(np.arange(document_count) % len(topics), lengths), rng.integers(20, size=lengths.sum())
    ]
    indices = np.where(rng.random(lengths.sum()) < 0.5, from_topic, rng.integers(len(words), size=lengths.sum()))
    documents = np.split(words[indices], lengths.cumsum()[:-1])
    corpus = [" ".join(document.tolist()) for document in documents]
    queries = [" ".join(rng.choice(document[:32], 8)) for document in documents[:query_count]]
    return to_pairs(list(zip(queries, corpus, strict=False))), corpus


def embed_by_hash(texts):
    """Return vectors that ignore meaning. Mining with them gives all sides the same negatives, which seldom repeat."""
    hashes = np.array([zlib.crc32(text.encode()) for text in texts])
    return np.sin(hashes[:, None] * np.sqrt(np.arange(2, 34))).astype(np.float32)


def create_model(shape, tokenizer, max_tokens, device, layer_count=None):
    """Return a model with random weights and mean pooling."""
    config = CONFIGS[shape](use_cache=False, **({"num_hidden_layers": layer_count} if layer_count else {}))
    with tempfile.TemporaryDirectory() as directory:  # `Transformer` only loads, so it loads a small placeholder
        transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=0)).save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        names = ["input_ids", "attention_mask", *["token_type_ids"] * (config.model_type == "bert")]
        module = Transformer(directory, max_seq_length=max_tokens, processor_kwargs={"model_input_names": names})
    torch.manual_seed(0)
    with torch.device(device):
        module.model = transformers.AutoModel.from_config(config)
    module.model.get_input_embeddings().weight.data *= 10  # so that words outweigh positions, and it can retrieve
    model = SentenceTransformer(modules=[module, Pooling(config.hidden_size)], device=device)
    model.model_card_data.local_files_only = True
    return model


def get_layers(model):
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def enable_flash_attention(model):
    """Turn on FlashAttention 2 and upstream's unpadding. Without the package, torch's build of the kernel stands in."""
    if not transformers.utils.is_flash_attn_2_available():
        modeling_flash_attention_utils._lazy_imports = lambda *_, **__: (None, _run_flash_kernel, None, None, None)
    model[0].config._attn_implementation = "flash_attention_2"
    model[0].unpad_inputs = True


def _run_flash_kernel(
    query,
    key,
    value,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(None, None),
):
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = dict(zip(("window_size_left", "window_size_right"), window_size, strict=True))
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *lengths, dropout_p, causal, False, scale=softmax_scale, **window
    )[0]
