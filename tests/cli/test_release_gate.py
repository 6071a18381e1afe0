"""The verdict, the manifest, resuming and pushing, with the static model and the run that commit 54326f3 stored."""

import json
import math
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from support.commands import load_weights, read_results

from st_hardneg import HardNegativeEvaluator, read_pairs, write_mined
from st_hardneg.cli.checkpoints import Checkpoints
from st_hardneg.corpus.columns import Columns
from st_hardneg.evaluation.evaluation_set import EvaluationSet

STORED = Path(__file__).parents[1] / "stored/release-54326f3/train"
COMMAND = "train words.jsonl --model base --num-negatives 1 --per-device-train-batch-size 16 --learning-rate 0.3"
CHECKPOINTED = f"{COMMAND} --checkpoints steps --save-steps 6"


@pytest.fixture(autouse=True)
def copy_stored_inputs(working_directory):
    shutil.copytree(STORED / "model", "base")
    shutil.copy(STORED / "pairs.jsonl", "words.jsonl")


def list_key_paths(values):
    nested = (
        f"{key}.{path}" for key, value in values.items() if isinstance(value, dict) for path in list_key_paths(value)
    )
    return {*values, *nested}


def test_output_has_the_held_out_queries_and_repeats_the_run(run_cli):
    run_cli(f"{COMMAND} --query-prompt 'q1 ' --seed 3 --output out")
    results, manifest = read_results("out"), read_results("out", "manifest.json")
    assert results["verdict"] == "better" and results["mining"]["queries"] == 160
    assert (manifest["base_model"]["query_prompt"], manifest["model"]["query_prompt"]) == (None, "q1 ")
    for source in ("out/held_out", "words.jsonl"):
        output = run_cli(f"evaluate {source} --model base --model out --output scores.json")
        assert read_results(".", "scores.json")["change"] == results["change"]
    assert "160 of the 210 queries of words.jsonl are trained on too, so they are left out" in output

    shutil.copy("out/recipe.yaml", ".")
    run_cli(manifest["command"].removeprefix("st-hardneg ") + " --output again")
    assert read_results("again") == results and read_results("again", "manifest.json") == manifest

    Path("out/training_queries.npy").unlink()  # as in a download from the Hub
    output = run_cli("evaluate words.jsonl --model base --model out")
    assert "neither clearly better" in output and "was trained on these queries" in output


def test_training_queries_cannot_make_a_model_better(run_cli):
    assert "was trained on these queries" in run_cli(f"{COMMAND} --eval-pairs words.jsonl --output out")
    assert read_results("out")["verdict"] == "unclear" and read_results("out")["change"]["ndcg@10"]["low"] > 0


def test_original_keeps_its_length_limit_and_prompts(run_cli, pairs):
    write_mined(pairs.select(range(24, 48)), "dev.jsonl")
    write_mined(pairs.select(range(8)).map(lambda row: {"anchor": row["anchor"][9:]}), "few.jsonl")
    flags = "--max-seq-length 6 --query-prompt 'a ' --max-steps 1 --num-negatives 1 --eval-pairs dev.jsonl"
    run_cli(f"train few.jsonl --model model {flags} --guard dev.jsonl --output out", status=3)
    results, evaluator = read_results("out"), HardNegativeEvaluator(read_pairs("dev.jsonl").pairs)
    assert results["before"] == results["guard"]["before"] == pytest.approx(evaluator("./model"), abs=1e-5)
    assert results["after"] == pytest.approx(evaluator("./out"), abs=1e-5) and results["verdict"] == "worse"


def test_worse_model_is_saved_but_not_pushed_and_its_best_weights_survive_a_resume(run_cli, hub):
    """A model that has learned the words is trained on wrong pairs, so its earliest weights are the best."""
    shutil.copy(STORED / "trained.safetensors", "base/model.safetensors")
    pairs = read_pairs("words.jsonl").pairs
    write_mined(Dataset.from_dict({"q": pairs["query"][:96:2], "d": pairs["answer"][111:207:2]}), "wrong.jsonl")
    write_mined(pairs.select(range(1, 210, 2)), "dev.jsonl")
    line = (
        f"{CHECKPOINTED.replace('words', 'wrong')} --num-train-epochs 3 --eval-pairs dev.jsonl --push-to-hub me/model"
    )
    assert "is worse than the original" in run_cli(f"{line} --output out", status=3)
    results = read_results("out")
    assert results["best_step"] == 3 and not hub["me/model"]["main"]
    assert results["after"] == pytest.approx(HardNegativeEvaluator(read_pairs("dev.jsonl").pairs)("./out"), abs=1e-5)

    shutil.rmtree("steps/checkpoint-9")
    line += " --resume --guard dev.jsonl"
    assert "The guard passed" in run_cli(f"{line} --guard-tolerance 100 --output again", status=3)
    assert torch.equal(load_weights("again"), load_weights("out"))

    Path("steps/best.pt").write_bytes(b"damaged")
    assert "The guard failed" in run_cli(
        f"{line.replace('eval-pairs dev', 'eval-pairs wrong')} --output last", status=3
    )
    assert read_results("last")["verdict"] == "unclear" and not hub["me/model"]["main"]


def test_push_is_checked_before_training_and_uploads_no_data_or_path(run_cli, hub, working_directory, monkeypatch):
    hub["me/public"] = {"main": {}}
    line = COMMAND.replace("words.jsonl", shlex.quote(str(working_directory / "words.jsonl")))
    line += f" --model {working_directory / 'base'} --checkpoints {working_directory / 'steps'} --output out"
    line += f" --guide {working_directory / 'base'} --proposers model,{working_directory / 'base'}"
    assert "exists and is public" in run_cli(f"{line} --push-to-hub me/public", status=1)
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "read-token")
        for repo in ("me/public --public", "me/new"):
            assert "no write access" in run_cli(f"{line} --push-to-hub {repo}", status=1)
    assert not list(working_directory.glob("steps/*")) and not Path("out").exists()

    assert "Pushed" in run_cli(f"{line} --push-to-hub me/new")
    files = hub["me/new"]["main"]
    assert files["model.safetensors"] == Path("out/model.safetensors").read_bytes() and b"me/new" in files["README.md"]
    assert {"results.json", "recipe.yaml", "modules.json", "manifest.json"} <= files.keys()
    assert not [name for name in files if name.startswith(("held_out", "training_queries"))]
    assert not [name for name, content in files.items() if str(working_directory).encode() in content]
    assert "Pushed" in run_cli(f"{line} --resume --push-to-hub me/public --public")  # as after an interrupted upload
    assert hub["me/public"]["main"]["model.safetensors"] == files["model.safetensors"]


def test_resume_rejects_another_model_or_other_data(run_cli):
    run_cli(f"{CHECKPOINTED} --output out")
    assert "160 of the 210 queries" in run_cli("evaluate words.jsonl --model base --model steps/checkpoint-6")
    shutil.copytree("base", "moved")
    shutil.copytree("base", "vocabulary")
    path = Path("vocabulary/tokenizer.json")
    path.write_text(path.read_text().replace('"q1"', '"other"'))
    Path("other.jsonl").write_text(Path("words.jsonl").read_text().replace("a3 b3", "a3 b4 b3"))
    for line, message in {
        f"{CHECKPOINTED} --model out": "another --model",
        f"{CHECKPOINTED} --model vocabulary": "another --model",
        f"{CHECKPOINTED} --query-prompt q1": "another --query-prompt",
        f"{CHECKPOINTED} --corpus-prompt a1": "another --corpus-prompt",
        f"{CHECKPOINTED} --corpus corpus.txt": "another --corpus",
        CHECKPOINTED.replace("words", "other"): "another SOURCE",
    }.items():
        assert message in run_cli(f"{line} --resume --output again", status=1)
    assert "other settings" in run_cli(f"{CHECKPOINTED} --resume --num-train-epochs 2 --output out", status=1)
    run_cli(f"{CHECKPOINTED} --model moved --eval-share 0.5 --resume --output again")
    assert read_results("again") == read_results("out")


def test_resume_skips_a_damaged_checkpoint(run_cli, caplog):
    run_cli(f"{CHECKPOINTED} --output out")
    for name in ("model.safetensors", "optimizer.pt", "rng_state.pth", "tokenizer.json", "trainer_state.json"):
        content = (path := Path("steps/checkpoint-10", name)).read_bytes()
        for damage in (path.unlink, path.touch, lambda: path.write_bytes(content[: len(content) // 2])):  # noqa: B023
            damage()
            assert Checkpoints(Path("steps"), 6, resume=True).resume_path == "steps/checkpoint-6"
        path.write_bytes(content)
    Path("steps/checkpoint-10/optimizer.pt").write_bytes(b"")
    run_cli(f"{CHECKPOINTED} --resume --output again")
    assert "checkpoint-10/optimizer.pt is damaged" in caplog.text
    assert read_results("again") == read_results("out") and torch.equal(load_weights("again"), load_weights("out"))
    for path in Path("steps").glob("*/scheduler.pt"):
        path.unlink()
    assert "no intact checkpoint" in run_cli(f"{CHECKPOINTED} --resume --output last", status=1)


def test_resume_finishes_a_run_that_was_terminated_during_any_evaluation(run_cli, monkeypatch):
    line, per_query = f"{CHECKPOINTED} --guard words.jsonl", HardNegativeEvaluator.per_query
    run_cli(f"{line} --output expected")
    for call_index in (0, 4, 5):  # the original, the final step, and the guard
        shutil.rmtree("steps")
        calls = iter(range(6))

        def evaluate_or_exit(*arguments, calls=calls, call_index=call_index):
            if next(calls) == call_index:
                raise SystemExit(143)  # as the handler of SIGTERM does
            return per_query(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(HardNegativeEvaluator, "per_query", evaluate_or_exit)
            run_cli(f"{line} --output out", status=143)
        assert Path("out/model.safetensors").exists() == (call_index == 5)
        run_cli(f"{line} --resume --output out")
        assert read_results("out") == read_results("expected")
        shutil.rmtree("out")


def test_checkpoints_of_the_release_resume_and_results_keep_their_keys(run_cli):
    shutil.copytree(STORED / "steps", "steps")
    line = f"{CHECKPOINTED} --guard words.jsonl --resume --output out"
    assert "another --query-prompt" in run_cli(f"{line} --query-prompt q1", status=1)
    run_cli(line)
    results, expected = read_results("out"), read_results(STORED)
    assert list_key_paths(expected) <= list_key_paths(results)
    assert results["before"] == pytest.approx(expected["before"], abs=1e-5)
    assert results["guard"]["evaluation"]["trained_queries"] == 160
    assert (results["verdict"], results["mining"]["queries"], results["steps"]) == ("better", 160, 10)

    shutil.rmtree("steps")
    assert "Nothing was scored" in run_cli(f"{CHECKPOINTED} --eval-share 0 --output unsplit")
    Path("steps/run.json").unlink()  # as release 0.1 left the directory
    shutil.rmtree("steps/checkpoint-14")
    run_cli(f"{CHECKPOINTED} --resume --output resumed")
    assert torch.equal(load_weights("resumed"), load_weights("unsplit"))


def test_output_can_be_the_working_directory_or_a_symlink(run_cli, working_directory, monkeypatch):
    for name in ("current", "target"):
        Path(name).mkdir()
    Path("link").symlink_to("target")
    run_cli(f"{COMMAND} --max-steps 1 --output link")
    assert Path("link").is_symlink() and read_results("target")["steps"] == 1
    monkeypatch.chdir("current")
    run_cli(f"{COMMAND.replace('words', '../words')} --model ../base --max-steps 1 --output .")
    assert read_results(".")["steps"] == 1 and SentenceTransformer(".").encode("q1").shape == (8,)


def test_model_is_kept_if_another_run_writes_the_output_first(run_cli, working_directory, monkeypatch):
    train = SentenceTransformerTrainer.train
    monkeypatch.setattr(SentenceTransformerTrainer, "train", lambda *a, **k: (train(*a, **k), copy_base_model()))
    monkeypatch.setattr(tempfile, "tempdir", str(working_directory))

    def copy_base_model():
        shutil.copytree("base", "out")

    directory = re.search(r"Cannot write out.* The model is in (\S+):", run_cli(f"{COMMAND} --output out", status=1))[1]
    assert torch.equal(load_weights("out"), load_weights("base"))
    assert "is better" in run_cli(f"evaluate {directory}/held_out --model base --model {directory}")


@pytest.mark.parametrize("grades", [(1, 3), (0.25, 0.9), (2, 2)])
def test_saved_held_out_set_keeps_its_texts_and_grades(grades):
    documents = ["pool\u2028opening\x85hours", 'pool\t"towels"\r\n', "['a', 'b']", "17"]
    rows = {"q": ["pool hours", "pool hours", "1"], "d": [*documents[:2], "17"], "relevance_grade": [*grades, 1]}
    expected = EvaluationSet("held out", Dataset.from_dict(rows), Columns("q", "d"), documents)
    expected.save_beir(Path("saved"))
    actual = HardNegativeEvaluator((data := read_pairs("saved", split="test")).pairs, data.corpus)
    assert actual.queries == expected.evaluator.queries and actual.num_documents == 4
    assert actual("bm25") == pytest.approx(expected.evaluator("bm25"))


def test_evaluate_uses_the_grades_of_qrels(run_cli):
    Path("beir/qrels").mkdir(parents=True)
    texts = {"queries": {"q": "pool hours"}, "corpus": {"a": "pool opening hours", "b": "pool towels", "c": "bikes"}}
    for name, rows in texts.items():
        lines = (json.dumps({"_id": key, "text": text}) for key, text in rows.items())
        Path(f"beir/{name}.jsonl").write_text("\n".join(lines))
    Path("beir/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\nq\ta\t1\nq\tb\t3\n")
    run_cli("evaluate beir --model bm25 --output scores.json")
    expected = (1 + 3 / math.log2(3)) / (3 + 1 / math.log2(3))
    assert read_results(".", "scores.json")["metrics"]["ndcg@10"] == pytest.approx(expected)
