"""Tiny models with random weights, one for each attention pattern, and batches of texts for them."""

from unittest import mock

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from sentence_transformers.util import batch_to_device

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
WINDOW = 24  # longer than the texts of the first equivalence check
WORDS = list("abcdefghijklmnop")
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
_BERT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = {"num_key_value_heads": 1, "head_dim": 16, "sliding_window": WINDOW}
_DECODER |= {"layer_types": ["sliding_attention", "full_attention"]}
_SPECIAL_TOKENS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1)
_GEMMA_2 = _DECODER | {"global_head_dim": 32, "hidden_size_per_layer_input": 8, "embedding_dim": 32}
_T5_GEMMA = _SIZES | _DECODER | {"vocab_size": 32, "attn_logit_softcapping": None, "initializer_range": 0.2}
ARCHITECTURES = {  # each one's config class and settings
    "BERT": ("BertConfig", _BERT),
    "RoBERTa": ("RobertaConfig", _BERT),
    "XLM-R": ("XLMRobertaConfig", _BERT),
    "MPNet": ("MPNetConfig", _BERT),
    "ModernBERT": ("ModernBertConfig", {"local_attention": 2 * WINDOW, **_SPECIAL_TOKENS}),
    "EmbeddingGemma": ("Gemma3TextConfig", _DECODER | {"use_bidirectional_attention": True, "sliding_window": 48}),
    "EmbeddingGemma 2": ("EmbeddingGemma2TextConfig", _GEMMA_2),
    "Qwen3": ("Qwen3Config", _DECODER | {"use_sliding_window": True}),
    "T5Gemma": ("T5GemmaConfig", {"encoder": _T5_GEMMA, "decoder": _T5_GEMMA}),
}


def make_random_backbone(name, directory, device="cpu", **settings):
    """Return a model in training mode. EmbeddingGemma 2 and T5Gemma have their windows in nested configs."""
    torch.manual_seed(0)
    tokens = ["[PAD]", "[MASK]", "[UNK]", "[CLS]", "[SEP]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    tokenizer.padding_side = "left" if name == "Qwen3" else "right"
    class_name, defaults = ARCHITECTURES[name]
    defaults = _SIZES | defaults | {"vocab_size": len(tokens), "pad_token_id": 0, "initializer_range": 0.2}
    config = getattr(transformers, class_name)(**defaults | settings)
    if name == "EmbeddingGemma 2":
        config = transformers.EmbeddingGemma2Config(text_config=config)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    with mock.patch.object(transformers.AutoProcessor, "from_pretrained", return_value=tokenizer):
        module = Transformer(str(directory))
    module.max_seq_length = 160
    pooling = Pooling(32, "lasttoken" if name == "Qwen3" else "mean")
    return SentenceTransformer(modules=[module, pooling], device=device).train()


def generate_columns(seed=0, row_count=4):
    """Return queries, positives and negatives, some of them several windows long."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers((3, 5, 5), (9, 40, 60), (row_count, 3))
    lengths[0, 2] = 3 * WINDOW
    return [[" ".join(rng.choice(WORDS, length)) for length in column] for column in lengths.T]


def generate_features(model, seed=0):
    return [batch_to_device(dict(model.preprocess(column)), model.device) for column in generate_columns(seed)]
