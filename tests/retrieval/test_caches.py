"""Cached token ids and vectors are reused only for the same tokenizer, model and function."""

import copy

import numpy as np
import pytest
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding, Transformer
from tokenizers import normalizers, processors
from transformers import BertConfig, BertModel, BertTokenizer

from st_hardneg import HardNegativeDataCollator, HardNegativeMiner
from st_hardneg.corpus.text_table import TextColumn, TextTable
from st_hardneg.encoding.model_encoder import ModelEncoder
from st_hardneg.encoding.prompts import InputFormat
from st_hardneg.encoding.tokenizer import ModelTokenizer

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c", "red", "fox", "owl", "##s", "elk"]
TEXTS = ["red foxs", "Elk owl", "owl yak elk fox red"]
PAIRS = {"anchor": ["red", "elk"], "positive": ["red fox", "elk owl"]}


def make_tokenizer(words):
    return BertTokenizer(vocab={word: index for index, word in enumerate(words)}, model_max_length=16)


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=20, **sizes)).save_pretrained(directory)
    make_tokenizer(WORDS).save_pretrained(directory)
    return SentenceTransformer(modules=[Transformer(str(directory)), Pooling(8)], device="cpu")


def get_backend(model):
    return model.tokenizer.backend_tokenizer


def get_key(model, **options):
    return ModelEncoder(model, InputFormat(None, "document"), **options).get_cache_key([])


TOKENIZER_CHANGES = {
    "vocabulary": lambda m: setattr(m[0], "processor", make_tokenizer([*WORDS[:8], *WORDS[:7:-1]])),
    "new token": lambda m: m.tokenizer.add_tokens(["yak"]),
    "token of the vocabulary": lambda m: m.tokenizer.add_tokens(["fox"]),
    "normalizer": lambda m: setattr(get_backend(m), "normalizer", normalizers.Replace("owl", "fox")),
    "template": lambda m: setattr(get_backend(m), "post_processor", processors.TemplateProcessing("$A")),
    "limit": lambda m: setattr(m, "max_seq_length", 4),
    "processing_kwargs": lambda m: m[0].processing_kwargs.update(text={"max_length": 5}),
}
MODEL_CHANGES = {
    "truncation side": lambda m: setattr(m.tokenizer, "truncation_side", "left"),
    "config": lambda m: setattr(m[0].config, "is_decoder", True),
    "module attribute": lambda m: setattr(m[0].model.embeddings.LayerNorm, "eps", 0.1),
    "activation": lambda m: setattr(m[0].model.encoder.layer[0].intermediate, "intermediate_act_fn", torch.nn.Tanh()),
    "buffer": lambda m: m[0].model.embeddings.position_ids.zero_(),
    "dtype": lambda m: m.bfloat16(),
    "dimension": lambda m: setattr(m, "truncate_dim", 4),
}


@pytest.mark.parametrize("name", TOKENIZER_CHANGES)
def test_token_cache_follows_tokenizer_change(tiny_model, name):
    model, table = copy.deepcopy(tiny_model), TextTable([TextColumn("text", TEXTS)], None)
    tokenizer = ModelTokenizer(model)
    before = table.get_tokens(np.arange(3), tokenizer).ids.tolist()
    TOKENIZER_CHANGES[name](model)
    features = model.preprocess(TEXTS)
    expected = features["input_ids"][features["attention_mask"].bool()].tolist()
    assert expected != before
    for reader in (tokenizer, ModelTokenizer(model)):
        assert table.get_tokens(np.arange(3), reader).ids.tolist() == expected


def test_collator_sees_added_tokens(tiny_model):
    model, rows = copy.deepcopy(tiny_model), [{"anchor": "yak", "positive": text} for text in TEXTS]
    collator = HardNegativeDataCollator(model, Dataset.from_list(rows))
    collator(rows)
    model.tokenizer.add_tokens(["yak", "fox"])
    assert torch.equal(collator(rows)["positive_input_ids"], model.preprocess(TEXTS)["input_ids"])


def test_cache_key_changes_with_the_model(tiny_model):
    keys = {"original": get_key(tiny_model), "autocast": get_key(tiny_model, autocast=torch.bfloat16)}
    with torch.autocast("cpu", torch.float16):
        keys["outer autocast"] = get_key(tiny_model)
    for name, change in (TOKENIZER_CHANGES | MODEL_CHANGES).items():
        change(model := copy.deepcopy(tiny_model))
        keys[name] = get_key(model)
    assert None not in keys.values() and len(set(keys.values())) == len(keys)
    (model := copy.deepcopy(tiny_model)).encode(TEXTS)
    assert get_key(model) == keys["original"]


def test_cache_key_covers_static_vocabulary():
    tokenizers = [make_tokenizer(words).backend_tokenizer for words in (WORDS, WORDS, [*WORDS[:8], *WORDS[:7:-1]])]
    modules = [StaticEmbedding(tokenizer, torch.eye(len(WORDS))) for tokenizer in tokenizers]
    first, same, other = (get_key(SentenceTransformer(modules=[module], device="cpu")) for module in modules)
    assert first == same != other


@pytest.mark.parametrize("kind", ["hook", "module", "normalizer"])
def test_custom_code_is_cached_only_under_cache_key(tiny_model, kind, caplog):
    model = copy.deepcopy(tiny_model)
    if kind == "hook":
        model[1].register_forward_hook(lambda *_: None)
    elif kind == "module":
        model.append(type("Scale", (torch.nn.Module,), {})())
    else:
        get_backend(model).normalizer = normalizers.Normalizer.custom(object())
    assert get_key(model) is None and "model.cache_key" in caplog.text
    keys = set()
    for model.cache_key in ("v1", "v2", "v1"):
        keys.add(get_key(model))
    assert None not in keys and len(keys) == 2


class CountingEmbedder:
    def __init__(self, cache_key=None):
        self.cache_key, self.text_count = cache_key, 0

    def encode_query(self, texts):
        return self.encode_document(texts)[:, ::-1]

    def encode_document(self, texts):
        self.text_count += len(texts)
        return np.array([[len(text), text.count("e"), 1] for text in texts])


def mine_with_cache(model, directory, pairs=PAIRS):
    options = {"num_negatives": 1, "rank_window": (0, 2), "sampling": "top", "output_scores": True}
    return HardNegativeMiner(model, Dataset.from_dict(pairs), cache_dir=directory, **options)(pairs)


def test_function_is_cached_only_under_cache_key(tmp_path, caplog):
    pairs = {"anchor": ["red", "eel elk"], "positive": ["red", "eel elk"]}  # each role has its own vectors
    expected, counts = mine_with_cache(CountingEmbedder(), None, pairs), []
    for key in (None, None, "v1", "v1", "v2"):
        embedder = CountingEmbedder(key)
        assert mine_with_cache(embedder, tmp_path, pairs) == expected
        counts.append(embedder.text_count)
    assert counts == [4, 4, 4, 0, 4]
    assert caplog.text.count("embed.cache_key") == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-20], lambda b: b[:-20] + bytes(4) + b[-16:]])
def test_damaged_cache_file_is_encoded_again(tmp_path, caplog, damage):
    expected = mine_with_cache(CountingEmbedder("v1"), tmp_path)
    (path := min(tmp_path.rglob("*.npy"))).write_bytes(damage(path.read_bytes()))
    embedder = CountingEmbedder("v1")
    assert mine_with_cache(embedder, tmp_path) == expected
    assert embedder.text_count == 2 and path.name in caplog.text
