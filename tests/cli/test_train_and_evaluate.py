"""`train` and `evaluate`: from files to a verdict."""

import json
import shutil

import pytest
import torch
from conftest import ACTIONS
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from support.commands import SHORT_RUN_FLAGS, load_weights, read_results, use_small_model  # noqa: F401
from support.training import make_trainer

from st_hardneg import ANCERefreshCallback, HardNegativeEvaluator, HardNegativeMiner, Recipe, read_pairs, write_mined
from st_hardneg.evaluation.intervals import compute_paired_interval

TRAIN_COMMAND = "train pairs.jsonl --model model --num-negatives 1 --per-device-train-batch-size 16"


@pytest.fixture
def code_word_command(working_directory):
    """Write 240 training and 24 evaluation pairs whose answers are code words, and return a `train` command."""
    codes = dict(zip(ACTIONS, ["apple", "river", "tiger", "piano", "cloud", "stone"], strict=True))
    rows = [
        {"query": f"{action} item {n}", "answer": f"the {code}"} for n in range(44) for action, code in codes.items()
    ]
    write_mined(Dataset.from_list(rows[:240]), "code_words.jsonl")
    (working_directory / "dev.csv").write_text(
        "Question;Answer\n" + "".join(f"{row['query']};{row['answer']}\n" for row in rows[240:])
    )
    return (
        "train code_words.jsonl --model model --num-negatives 1 --per-device-train-batch-size 16 --learning-rate 1e-3"
    )


def test_verdict_matches_the_evaluator_on_the_saved_model(run_cli, working_directory, code_word_command):
    output = run_cli(f"{code_word_command} --eval-pairs dev.csv --output out")
    assert "The trained model is better than the original" in output and "24 queries (dev.csv) among 6" in output
    assert "Each of 240 queries got 1 hard negative" in output and "hardneg/" not in output
    evaluator, results = HardNegativeEvaluator(read_pairs("dev.csv").pairs), read_results("out")
    assert results["before"] == pytest.approx(evaluator("./model"), abs=1e-5)
    assert results["after"] == pytest.approx(evaluator("./out"), abs=1e-5)
    scores = [evaluator.per_query(name)["ndcg@10"] for name in ("./out", "./model")]
    interval = compute_paired_interval(*scores, clusters=list(range(6)) * 4)
    assert tuple(results["change"]["ndcg@10"].values()) == pytest.approx(interval)

    assert "out is better than model" in run_cli("evaluate dev.csv --model model --model out --output both.json")
    assert json.loads((working_directory / "both.json").read_text())["change"] == results["change"]
    card = (working_directory / "out/README.md").read_text()
    assert (
        "#### Hard Negatives" in card
        and "ndcg@10" in card
        and str(working_directory) not in card.split("#### Hard Neg")[1][:999]
    )


@pytest.fixture
def llama_index_evaluator(working_directory, pairs, corpus):
    """Write a validation file that includes its corpus, and return the equivalent evaluator."""
    queries, documents = dict(enumerate(pairs["anchor"][40:])), dict(enumerate(corpus[40:]))
    relevant_docs = {index: [str(index)] for index in queries}
    (working_directory / "val.json").write_text(
        json.dumps({"queries": queries, "corpus": documents, "relevant_docs": relevant_docs})
    )
    return HardNegativeEvaluator(pairs.select(range(40, 48)), corpus[40:])


def test_evaluation_file_is_scored_against_its_corpus(run_cli, working_directory, llama_index_evaluator):
    expected = f"{100 * llama_index_evaluator('./model')['ndcg@10']:.1f}"
    (working_directory / "other.txt").write_text("\n".join(f"How do I {action} my subscription?" for action in ACTIONS))
    assert expected in run_cli("evaluate val.json --model model").splitlines()[-1]
    assert "among 40 documents" in run_cli(
        f"{TRAIN_COMMAND} --max-steps 1 --corpus other.txt --eval-pairs val.json --output out"
    )
    compared = run_cli(f"compare pairs.jsonl --model model {SHORT_RUN_FLAGS} --corpus other.txt --eval-pairs val.json")
    assert expected in next(line for line in compared.splitlines() if line.startswith("untrained"))


def test_evaluate_accepts_every_model_type_and_the_held_out_split(run_cli, working_directory, model_paths, pairs):
    DatasetDict({"train": pairs.take(40), "validation": pairs.skip(40)}).save_to_disk("splits")
    for name in ("bm25", model_paths["sparse"], model_paths["multi"]):
        assert "Scored on 8 queries" in run_cli(f"evaluate splits --model {name}")
    assert "8 queries (splits, validation)" in run_cli(
        f"train splits --model model {SHORT_RUN_FLAGS} --eval-split validation --output out"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN_COMMAND} --eval-split dev", "only training queries"),
        (f"{TRAIN_COMMAND} --guard missing.csv", "no file or directory"),
        (f"{TRAIN_COMMAND} --teacher model", "takes no teacher"),
        (f"{TRAIN_COMMAND} --dtype float16", "cannot be trained"),
        (f"{TRAIN_COMMAND} --max-seq-length 513", "more than the 512 tokens"),
        (f"{TRAIN_COMMAND} --lora-alpha 8", "require lora_rank"),
        (f"{TRAIN_COMMAND} --matryoshka-dims 999", "cannot exceed"),
        (f"{TRAIN_COMMAND} --push-to-hub me/model", "needs a token"),
        (f"{TRAIN_COMMAND} --model bm25", "no weights"),
        ("evaluate pairs.jsonl --model a --model b --model c", "two models at a time"),
    ],
)
def test_invalid_arguments_fail_before_training(line, message, run_cli, working_directory, monkeypatch):
    monkeypatch.setattr("st_hardneg.cli.hub.get_token", lambda: None)
    assert message in run_cli(f"{line} --output out", status=1)
    assert not (working_directory / "out").exists()


def test_lora_trains_only_target_layers_resumes_and_is_saved_merged(run_cli, working_directory, monkeypatch):
    models, train = [], SentenceTransformerTrainer.train
    monkeypatch.setattr(
        SentenceTransformerTrainer, "train", lambda self, **options: models.append(self.model) or train(self, **options)
    )
    line = f"{TRAIN_COMMAND} --lora-rank 4 --lora-modules query,value --gradient-checkpointing --max-seq-length 16"
    line += " --matryoshka-dims 384,64 --eval-pairs pairs.jsonl --checkpoints steps --save-steps 2"
    run_cli(f"{line} --output out")
    assert models[0].transformers_model.is_activation_checkpointing
    before, after = (load_file(working_directory / name / "model.safetensors") for name in ("model", "out"))
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed == {"query", "value"}
    assert (
        SentenceTransformer("out").max_seq_length == 16
        and "MatryoshkaLoss" in (working_directory / "out/README.md").read_text()
    )
    assert read_results("out")["after"] == pytest.approx(
        HardNegativeEvaluator(read_pairs("pairs.jsonl").pairs)("./out"), abs=1e-4
    )
    recipe = Recipe.from_pretrained("out")
    assert (recipe.model.lora_rank, recipe.training.learning_rate, recipe.loss.matryoshka_dims) == (4, 2e-4, (384, 64))
    shutil.rmtree(working_directory / "steps/checkpoint-3")
    run_cli(f"{line} --resume --output again")
    torch.testing.assert_close(load_weights("again"), load_weights("out"))


def test_half_precision_weights_are_trained_in_float32_by_default(run_cli, working_directory):
    SentenceTransformer("model").half().save("half", create_model_card=False)
    for flags, dtype in {"": torch.float32, "--dtype bfloat16 --lora-rank 2": torch.bfloat16}.items():
        run_cli(f"{TRAIN_COMMAND} --model half --max-steps 2 --per-device-train-batch-size 2 {flags} --output out")
        assert load_weights("out").dtype == dtype and load_weights("out").isfinite().all()
        shutil.rmtree("out")


def test_remote_code_requires_the_flag_and_no_recipe_can_enable_it(run_cli, working_directory, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(working_directory / "modules"))
    shutil.copytree("model", "custom")
    (working_directory / "custom/modeling.py").write_text(
        "from transformers import BertModel\nopen('ran', 'w').close()\nclass CustomModel(BertModel):\n    pass\n"
    )
    config = json.loads((working_directory / "custom/config.json").read_text()) | {
        "auto_map": {"AutoModel": "modeling.CustomModel"}
    }
    (working_directory / "custom/config.json").write_text(json.dumps(config))
    run_cli("evaluate pairs.jsonl --model custom")
    assert not (working_directory / "ran").exists()
    run_cli("evaluate pairs.jsonl --model custom --trust-remote-code")
    assert (working_directory / "ran").exists()
    for section in ("model", "training"):
        for name in ("trust_remote_code", "push_to_hub"):
            with pytest.raises(ValueError, match="Unknown setting"):
                Recipe.parse({section: {name: True}})


def test_model_card_describes_mining_and_each_refresh_logs_one_line(
    model, model_path, pairs, corpus, tmp_path, capsys, caplog
):
    callback = ANCERefreshCallback([*corpus, "A secret"], num_negatives=3, guide=model_path, every=1)
    make_trainer(model, pairs, tmp_path, callbacks=[callback]).train()
    assert "hardneg" not in capsys.readouterr().out
    lines = [line for line in caplog.messages if line.startswith("Mining round")]
    assert len(lines) == 3 and lines[2].startswith("Mining round 3, step 2: 3 hard negatives for each of 48 queries")

    model.save_pretrained(str(tmp_path / "saved"))
    section = (tmp_path / "saved/README.md").read_text().split("#### Hard Negatives")[1].split("####")[0]
    assert all(text in section for text in ("`num_negatives`: 3", "81 documents", "refreshed twice", "false negatives"))
    assert not any(text in section for text in (*corpus, "A secret", *pairs["anchor"], model_path))


def test_group_column_accepts_a_nested_field(run_cli, working_directory, shared_model, pairs):
    nested = pairs.add_column("metadata", [{"file_name": query.split()[-1], "page": 1} for query in pairs["anchor"]])
    flat = pairs.add_column("file", [query.split()[-1] for query in pairs["anchor"]])
    expected = HardNegativeMiner(shared_model, flat, group_column="file")(pairs[:])
    corpus = nested.remove_columns("anchor").rename_column("positive", "chunk")
    assert HardNegativeMiner(shared_model, nested, group_column="metadata.file_name")(pairs[:]) == expected
    assert HardNegativeMiner(shared_model, pairs, corpus, group_column="metadata.file_name")(pairs[:]) == expected
    with pytest.raises(ValueError, match=r"Did you mean 'metadata\.file_name'"):
        HardNegativeMiner(shared_model, nested, group_column="metadata.filename")
    write_mined(nested, "nested.jsonl")
    assert "Wrote" in run_cli(
        f"train nested.jsonl --model model {SHORT_RUN_FLAGS} --group-column metadata.file_name --output out"
    )
    assert "denoised" in run_cli(
        f"compare nested.jsonl --model model {SHORT_RUN_FLAGS} --group-column metadata.file_name"
    )
