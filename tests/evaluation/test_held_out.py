import pytest
from datasets import Dataset
from support.commands import load_small_model

from st_hardneg.corpus.columns import Columns
from st_hardneg.evaluation.held_out import find_training_queries, hash_training_queries, split_queries


@pytest.fixture(scope="module")
def small_model(model_path):
    model = load_small_model(model_path)
    model.max_seq_length = 16
    return model


def split_rows(rows, model, count=50):
    dataset = Dataset.from_list([{"q": query, "d": document} for query, document in rows])
    return split_queries(dataset, Columns("q", "d"), model, count)


def tokenize_column(dataset, name, model):
    return set(map(tuple, model.tokenizer(dataset[name][:], truncation=True, max_length=16)["input_ids"]))


@pytest.mark.parametrize("document_count", [3, 10_000])
@pytest.mark.parametrize(
    "templates",
    [
        ["what is {}", "WHAT IS {}", "What Is {}"],
        ["cafe {}?", "café {} ?", "caf\u200bé {}?"],
        ["{} 😀", "{} 🚲", "{} 🎹"],
        [f"{{}} {'a ' * 20} {end}" for end in "xyz"],
    ],
    ids=["case", "accents", "unknown tokens", "truncation"],
)
def test_queries_with_equal_tokens_stay_together(small_model, templates, document_count):
    rows = [
        (text.format(n), f"answer {(3 * n + k) % document_count}")
        for k, text in enumerate(templates)
        for n in range(90)
    ]
    split = split_rows(rows, small_model)
    assert not tokenize_column(split.training, "q", small_model) & tokenize_column(split.held_out, "q", small_model)
    assert len(split.training) + len(split.held_out) == len(rows) and 50 <= len(split.held_out) <= 90
    keys = hash_training_queries(split.training, "q", small_model)
    assert not find_training_queries(split.held_out["q"][:], keys, small_model).any()
    assert find_training_queries(
        [rows[0][0].upper(), rows[-1][0]],
        hash_training_queries(Dataset.from_dict({"q": [rows[90][0], rows[89][0]]}), "q", small_model),
        small_model,
    ).all()


@pytest.mark.parametrize(("document_count", "queries_per_document"), [(40, 5), (200, 5), (30, 10), (40, 20)])
def test_queries_of_one_positive_stay_together(small_model, document_count, queries_per_document):
    spellings = ["chunk {}", "CHUNK {}"]
    rows = [
        (f"{n} q {k}", spellings[k % 2].format(n)) for k in range(queries_per_document) for n in range(document_count)
    ]
    split = split_rows(rows, small_model)
    assert not tokenize_column(split.training, "d", small_model) & tokenize_column(split.held_out, "d", small_model)
    assert not split.shares_positives and len(split.held_out) == max(50, 8 * queries_per_document)


@pytest.mark.parametrize(("class_count", "class_size"), [(6, 40), (60, 40), (12, 20)])
def test_every_class_is_trained_on(small_model, class_count, class_size):
    split = split_rows(
        [(f"{n} q {k}", f"class {n}") for k in range(class_size) for n in range(class_count)], small_model
    )
    assert split.shares_positives and len(split.held_out) == 50 and len(set(split.training["d"])) == class_count


@pytest.mark.parametrize("size", [2, 30])
def test_held_out_query_is_no_training_positive(small_model, size):
    rows = [(f"{n} a {k}", f"{n} a {(k + 1) % size}") for n in range(300 // size) for k in range(size)]
    split = split_rows(rows, small_model)
    assert len(split.held_out) == 50 and not set(split.held_out["q"]) & {*split.training["q"], *split.training["d"]}


def test_indistinguishable_queries_are_rejected(small_model):
    with pytest.raises(ValueError, match="distinguishes only 1 of them"):
        split_rows([(f"{'a ' * 20} {n}", f"answer {n}") for n in range(200)], small_model)
