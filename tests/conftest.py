import copy
import gc
import multiprocessing
import os
import shlex
import sys
from pathlib import Path

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:  # some mirrors advise a value that overflows `select`
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import datasets
import pytest
import torch
from hypothesis import settings
from sentence_transformers import CrossEncoder, MultiVectorEncoder, SentenceTransformer, SparseEncoder
from transformers import AutoTokenizer, BertForMaskedLM, BertTokenizer

from st_hardneg import write_mined
from st_hardneg.cli import main

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")
datasets.disable_progress_bars()
torch.set_num_threads(1)
multiprocessing.set_forkserver_preload(["st_hardneg.integration.callback"])  # or each worker imports for ten seconds

pytest_plugins = ["support.hub"]

NOUNS = ["card", "password", "order", "flight", "invoice", "account", "booking", "subscription"]
ACTIONS = {"cancel": "Cancelling", "change": "Changing", "find": "Finding", "renew": "Renewing", "share": "Sharing"}
ACTIONS["print"] = "Printing"


def pytest_collection_finish():
    """Each trainer runs the garbage collector, which would spend half a second on the imported modules."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report leaks at exit


def prune_vocabulary(model, tokenizer, texts, token_ids):
    """Keep only `token_ids` and the tokens of `texts`, and return the new tokenizer. Other words become letters."""
    letters = [token_id for token, token_id in tokenizer.vocab.items() if len(token) == 3 and token.isascii()]
    words = tokenizer(list({word for text in texts for word in text.split()}))["input_ids"]
    token_ids = sorted({*tokenizer.all_special_ids, *token_ids, *letters, *(n for word in words for n in word)})
    vectors = model.get_input_embeddings().weight.data[token_ids]
    model.resize_token_embeddings(len(token_ids)).weight.data.copy_(vectors)
    return BertTokenizer(vocab={token: n for n, token in enumerate(tokenizer.convert_ids_to_tokens(token_ids))})


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """all-MiniLM-L6-v2 with two layers and no dropout. Its full embedding table would dominate each optimizer step."""
    config = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", config_kwargs=config, device="cpu")
    model.max_seq_length = 64
    sources = [source.read_text("utf-8") for source in Path(__file__).parent.rglob("*.py")]
    tokenizer = prune_vocabulary(model[0].auto_model, model.tokenizer, sources, range(3500))
    tokenizer.model_max_length = 64
    path = tmp_path_factory.mktemp("model")
    model.save(str(path), create_model_card=False)
    tokenizer.save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def shared_model(model_path):
    """One instance for the tests that do not modify the model."""
    return SentenceTransformer(model_path, device="cpu")


@pytest.fixture
def model(shared_model):
    return copy.deepcopy(shared_model)


@pytest.fixture(scope="session")
def model_paths(model_path, tmp_path_factory):
    """A saved model of each type. The sparse and the multi-vector one are the dense one's first layer under a head."""
    directory = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    config = {"num_hidden_layers": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    masked = BertForMaskedLM.from_pretrained(model_path, **config)
    masked.cls.predictions.transform.dense.weight.data = torch.eye(384)
    masked.cls.predictions.bias.data -= 3.5
    words, common_ids = [*NOUNS, *ACTIONS, *ACTIONS.values()], [*range(999, 1070), *range(1996, 3500)]
    tokenizer = prune_vocabulary(masked, AutoTokenizer.from_pretrained(model_path), words, common_ids)
    tokenizer.save_pretrained(directory / "masked")
    masked.save_pretrained(directory / "masked")
    colbert = MultiVectorEncoder(model_path, config_kwargs=config, device="cpu")
    colbert[0].query_expansion = {"strategy": "fixed", "length": 12}
    models = {
        "sparse": SparseEncoder(str(directory / "masked"), device="cpu"),
        "multi": colbert,
        "reranker": CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", config_kwargs=config, device="cpu"),
    }
    for name, saved_model in models.items():
        saved_model.save(str(directory / name), create_model_card=False)
    return {"dense": model_path} | {name: str(directory / name) for name in models}


@pytest.fixture
def load_model(model_paths):
    classes = {"dense": SentenceTransformer, "sparse": SparseEncoder, "multi": MultiVectorEncoder}
    return lambda model_type: classes.get(model_type, CrossEncoder)(model_paths[model_type], device="cpu")


@pytest.fixture
def pairs():
    rows = [
        {
            "anchor": f"how do I {action} my {noun}",
            "positive": f"{gerund} your {noun} takes a minute" + " and is free" * (index % 4),
        }
        for index, noun in enumerate(NOUNS)
        for action, gerund in ACTIONS.items()
    ]
    return datasets.Dataset.from_list(rows)


@pytest.fixture
def corpus(pairs):
    templates = ["Fees for a {}", "The history of the {}", "A lost {} is rarely stolen", "Who may hold a {}?"]
    return [*pairs["positive"], *(model_type.format(noun) for noun in NOUNS for model_type in templates)]


@pytest.fixture
def working_directory(tmp_path, monkeypatch, pairs, corpus, model_path):
    monkeypatch.chdir(tmp_path)
    write_mined(pairs.add_column("id", list(range(len(pairs)))), "pairs.jsonl")
    (tmp_path / "corpus.txt").write_text("\n".join(corpus))
    (tmp_path / "model").symlink_to(model_path)
    return tmp_path


@pytest.fixture
def run_cli(working_directory, monkeypatch, capsys):
    """Run a command in this process, and return what it printed."""

    def run_command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["st-hardneg", *shlex.split(line)])
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
            patch.setenv("ST_HARDNEG_DEBUG", "" if status else "1")
            patch.setattr("signal.signal", lambda *_: None)
            main()
        output = capsys.readouterr()
        assert exit_info.value.code == status, output
        return output.err if status == 1 else output.out

    return run_command
