import csv
import json
import multiprocessing
import os
import socket
import subprocess
import sys

import pytest
import torch
from sentence_transformers import SentenceTransformer
from support.commands import SHORT_RUN_FLAGS, load_weights, run_as_rank, use_small_model  # noqa: F401

from st_hardneg import HardNegativeMiner, Recipe, read_pairs, write_mined
from st_hardneg.cli.flags import SECTIONS
from st_hardneg.io.review_sheet import MARK


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def launch_two_processes(line):
    # --multi_gpu selects the launcher that starts local processes; ACCELERATE_USE_CPU keeps them on the CPU.
    options = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {find_free_port()}"
    environment = os.environ | {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, *f"-m accelerate.commands.launch {options} -m st_hardneg.cli {line}".split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def test_help_does_not_import_heavy_libraries():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "st_hardneg.cli", "train", "--help"], capture_output=True, text=True
    )
    imported = {line.rsplit("|", 1)[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "datasets", "transformers", "huggingface_hub"}
    for settings in SECTIONS.values():
        for name in settings.model_fields:
            assert (f"--{name.replace('_', '-')}" in result.stdout) == (name != "teacher")


@pytest.mark.parametrize(
    "command", ["", "mine", "train", "evaluate", "audit", "compare", "demo", "review import", "publish-recipes"]
)
def test_help_of_each_command_has_an_example(run_cli, command):
    assert f"Example: st-hardneg {command}" in run_cli(f"{command} --help")


def test_mine_matches_the_python_api(run_cli, corpus):
    line = "mine pairs.jsonl --model model --corpus corpus.txt --num-negatives 2 --seed 3 --rank-window 1,9"
    assert "Wrote out.jsonl" in run_cli(f"{line} --no-veto-overlap --alpha none --query-prompt Q: --output out.jsonl")
    pairs = read_pairs("pairs.jsonl").pairs
    options = {"num_negatives": 2, "seed": 3, "rank_window": (1, 9), "veto_overlap": False, "alpha": None}
    miner = HardNegativeMiner("./model", pairs, corpus, query_prompt="Q:", **options)
    assert read_pairs("out.jsonl").pairs.to_list() == pairs.map(miner, batched=True).to_list()


def test_mine_keeps_or_replaces_existing_negatives(run_cli, working_directory, pairs):
    rows = [{"query": row["anchor"], "pos": [row["positive"]], "neg": ["dataset negative"]} for row in pairs]
    (working_directory / "flag.json").write_text(json.dumps(rows))
    line = "mine flag.json --model model --num-negatives 2 --layout flagembedding --output out.json"
    run_cli(line)
    assert {(row["neg"][0], len(row["neg"])) for row in json.loads((working_directory / "out.json").read_text())} == {
        ("dataset negative", 3)
    }
    run_cli(f"{line} --output-scores")
    row = json.loads((working_directory / "out.json").read_text())[0]
    assert [len(row[name]) for name in ("pos", "pos_scores", "neg", "neg_scores")] == [1, 1, 3, 3]
    (working_directory / "scored.json").write_text((working_directory / "out.json").read_text())
    assert "Add --output-scores" in run_cli(line.replace("flag.json", "scored.json"), status=1)
    run_cli(f"{line} --output-scores --existing replace")
    row = json.loads((working_directory / "out.json").read_text())[0]
    assert [len(row[name]) for name in ("pos", "pos_scores", "neg", "neg_scores")] == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mine pairs.jsonl --output out.csv", "spreadsheet"),
        ("mine pairs.jsonl --output pairs.jsonl/out.jsonl", "not a writable directory"),
        ("mine pairs.jsonl --output out.jsonl --layout tuple", "Did you mean 'n-tuple'"),
        ("mine missing.jsonl --output out.jsonl", "no file or directory 'missing.jsonl'"),
        ("mine pairs.jsonl --output out.jsonl --anchor-column ancor", "Did you mean 'anchor'"),
        ("mine pairs.jsonl --output out.jsonl --num-negatives 0", "num_negatives=0 mines nothing"),
        ("mine pairs.jsonl --output out.jsonl --num-negatives 5 --rank-window 0,2", "more than rank_window"),
        ("mine pairs.jsonl --output out.jsonl --recipe balancd", "Did you mean 'balanced'"),
        ("mine pairs.jsonl --output out.jsonl", "no directory './no-such-model'"),
        ("train pairs.jsonl --output .", "not an empty directory"),
        ("train pairs.jsonl --output out --resume", "found no checkpoint"),
        ("train pairs.jsonl --output out --checkpoints out/steps", "is inside --output"),
        ("compare pairs.jsonl --exclude corpus.txt", "does not use --exclude"),
        ("audit pairs.jsonl --review sheet.xlsx", "End its name in .csv"),
        ("audit pairs.jsonl --output .", "is a directory"),
        ("mine pairs.jsonl --output ./pairs.jsonl", "would be overwritten"),
        ("mine missing.csv --corpus pairs.jsonl --output pairs.jsonl", "would be overwritten"),
        ("mine . --output pairs.jsonl", "would be overwritten"),
        ("audit pairs.jsonl --review pairs.jsonl", "would be overwritten"),
    ],
)
def test_invalid_arguments_fail_before_the_model_loads(run_cli, working_directory, line, message):
    files_before = set(working_directory.iterdir())
    output = run_cli(f"{line} --model ./no-such-model", status=1)
    assert message in output
    assert "Traceback" not in output
    assert set(working_directory.iterdir()) == files_before


def test_train_saves_its_recipe_and_resumes(run_cli, working_directory):
    line = f"train pairs.jsonl --model model --recipe bm25-dense {SHORT_RUN_FLAGS} --seed 7 --loss-alpha 0.9 --every 2"
    line += " --query-prompt Q: --checkpoints steps --save-steps 2"
    run_cli(f"{line} --output first")
    assert Recipe.from_pretrained(working_directory / "first") == Recipe.from_pretrained("bm25-dense").updated(
        miner={"num_negatives": 1, "seed": 7},
        loss={"alpha": 0.9},
        refresh={"every": 2},
        training={"max_steps": 4, "per_device_train_batch_size": 8, "seed": 7},
    )
    assert SentenceTransformer("first").prompts["query"] == "Q:"
    assert not torch.equal(load_weights("first"), load_weights("model"))
    assert "Add --resume" in run_cli(f"{line} --output second", status=1)
    (working_directory / "steps/checkpoint-4/trainer_state.json").unlink()  # as if killed while saving
    assert "with --learning-rate 2e-05" in run_cli(f"{line} --output second --resume --learning-rate 0.01", status=1)
    run_cli(f"{line} --output second --resume")
    assert torch.equal(load_weights("first"), load_weights("second"))


@pytest.mark.parametrize("flags", ["--group-column source", "--existing replace --start 1"])
def test_train_reads_csv_with_labels_and_metadata(run_cli, working_directory, pairs, flags):
    rows = [f"{n};{row['anchor']};{row['positive']};page {n // 2};1" for n, row in enumerate(pairs)]
    rows.append(f"48;{pairs[0]['anchor']};dataset negative;;0")
    (working_directory / "sheet.csv").write_text("\n".join(["ID;Question;Answer;Source;Label", *rows]))
    run_cli(f"train sheet.csv --model model {SHORT_RUN_FLAGS} {flags} --output out")
    assert not torch.equal(load_weights("out"), load_weights("model"))


def test_audit_exports_a_sheet_that_review_imports(run_cli, working_directory):
    output = run_cli("audit pairs.jsonl --model model --corpus corpus.txt --full-labels pairs.jsonl --review sheet.csv")
    assert Recipe.from_pretrained(output.split("Use the recipe '")[1].split("'")[0]).description
    assert "how do I" in (working_directory / "audit.html").read_text()
    with open("sheet.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    rows[0][MARK] = "yes"
    with open("sheet.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert "By 1 mark," in run_cli("audit pairs.jsonl --model model --corpus corpus.txt --calibration sheet.csv")
    assert "from 20 verdicts" in run_cli(
        "mine pairs.jsonl --model model --calibration pairs.jsonl --calibration-budget 20 --output o.json"
    )
    assert "49 pairs, from 48" in run_cli(
        "review import sheet.csv pairs.jsonl --output new.jsonl --verified verified.jsonl"
    )
    added = read_pairs("new.jsonl").pairs[-1]
    assert {"anchor": added["anchor"], "positive": added["positive"]} in read_pairs("verified.jsonl").pairs.to_list()


def test_compare_evaluates_on_eval_pairs(run_cli, pairs):
    write_mined(pairs.select(range(36)), "train.jsonl")
    write_mined(pairs.select(range(36, 48)).rename_columns({"anchor": "q", "positive": "d"}), "dev.jsonl")
    output = run_cli(f"compare train.jsonl --model model --corpus corpus.txt --eval-pairs dev.jsonl {SHORT_RUN_FLAGS}")
    assert "over 12 held-out queries" in output


def test_two_process_mining_matches_single_process(run_cli, working_directory):
    line = "mine pairs.jsonl --model model --corpus corpus.txt --sampling top --rank-window 0,10"
    with multiprocessing.get_context("forkserver").Pool(2) as pool:  # much faster to start than the launcher
        port, command = find_free_port(), f"{line} --output two.jsonl"
        outputs = pool.starmap_async(run_as_rank, [(0, port, command), (1, port, command)], 1).get(600)
    assert "".join(outputs).count("Wrote two.jsonl") == 1
    run_cli(f"{line} --output one.jsonl")
    assert (working_directory / "two.jsonl").read_text() == (working_directory / "one.jsonl").read_text()


def test_two_process_training_saves_one_model(working_directory):
    line = f"train pairs.jsonl --model model {SHORT_RUN_FLAGS} --eval-pairs pairs.jsonl"
    line += " --guard pairs.jsonl --guard-tolerance 9"
    assert launch_two_processes(f"{line} --output out").count("Wrote out") == 1
    results = json.loads((working_directory / "out/results.json").read_text())
    assert results["after"] == pytest.approx(results["guard"]["after"], abs=1e-5)
    state = json.loads((working_directory / "out/trainer_state.json").read_text())
    assert state["epoch"] == pytest.approx(4 * 8 * 2 / 48)
    assert not torch.equal(load_weights("out"), load_weights("model"))


def test_replaced_negatives_remain_in_the_corpus(run_cli, working_directory, pairs, corpus):
    rows = [pairs[n] | {f"negative_{k}": f"other {n} {k}" for k in range(1, 6)} for n in range(16)]
    (working_directory / "five.json").write_text(json.dumps(rows))
    assert "from 96 documents" in run_cli(
        "mine five.json --model model --existing replace --num-negatives 2 --output o.json"
    )
    assert list(json.loads((working_directory / "o.json").read_text())[0]) == [
        "anchor",
        "positive",
        "negative_1",
        "negative_2",
    ]


def test_train_accepts_missing_negatives_and_metadata(run_cli, working_directory, pairs):
    rows = [f"{row['anchor']},{row['positive']},{'no' * (n % 2)},{'note' * (n % 3)}" for n, row in enumerate(pairs)]
    (working_directory / "missing.csv").write_text(
        "\n".join(["question,answer,negative,answer_html", *rows]).replace(",no,", ",a cat,")
    )
    assert "Wrote out" in run_cli(f"train missing.csv --model model {SHORT_RUN_FLAGS} --output out")
