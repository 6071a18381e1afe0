"""Two gloo processes on loopback must match a single process. This file is also the script that they run."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from sentence_transformers import MultiVectorEncoder, SentenceTransformer
from support.training import collect_features, get_logged_values, make_random_model, make_trainer
from torch.nn.parallel import DistributedDataParallel

from st_hardneg import (
    ANCERefreshCallback,
    CachedDenoisedMultipleNegativesRankingLoss,
    DenoisedMultipleNegativesRankingLoss,
    HardNegativeDataCollator,
    HardNegativeMiner,
    MultiVectorDenoisedMultipleNegativesRankingLoss,
)
from st_hardneg.distributed import ProcessGroup

DOCUMENTS = [f"d{n} w{n % 7}" for n in range(301)]
PAIRS = Dataset.from_dict({"q": [f"q{n % 50} w{n % 50 % 7}" for n in range(64)], "d": [*DOCUMENTS[:63], "stray"]})
TEXTS = [*DOCUMENTS, *PAIRS["q"], "stray"]
ROWS = [
    {"q": "cats", "d": "a feline", "negatives": ["a dog " * 30, "a fish"]},
    {"q": "dogs", "d": "a hound", "negatives": ["a feline"]},
    {"q": "cats", "d": "a kitten", "negatives": []},
    {"q": "birds", "d": "a tiger", "negatives": ["a hound"]},
    {"q": "cats", "d": "a tiger", "negatives": []},  # in no rank's batch
]


def run_workload(model_path, sparse_path, multi_path, output_directory):
    processes, results = ProcessGroup.from_world(), {}
    model = make_random_model(TEXTS)
    results["auto"] = HardNegativeMiner(model, PAIRS, DOCUMENTS, show_progress_bar=False)(PAIRS[:])
    results["encoded"] = model[0].encoded
    options = {"proposers": ["model", "bm25"], "guide": make_random_model(TEXTS, 1), "show_progress_bar": False}
    results["fused"] = HardNegativeMiner(model, PAIRS.select(range(5)), DOCUMENTS, **options)(PAIRS[:5])

    for name, ranker in {"bm25": "bm25", "sparse": sparse_path, "multi": multi_path}.items():
        options = {"rank_window": (0, 4), "teacher": ranker, "guide": ranker, "show_progress_bar": False}
        rows = PAIRS.select([46, 47, 48, 49, 58, 63])
        results[name] = HardNegativeMiner(ranker, rows, DOCUMENTS[40:80], **options)(rows[:])["scores"]
        miner = HardNegativeMiner(ranker, PAIRS, DOCUMENTS[:90], calibration=lambda q, _, d: q[-1] == d[-1])
        assert miner.report.verdicts == 200

    model = MultiVectorEncoder(multi_path, device="cpu")
    batch = HardNegativeDataCollator(model, Dataset.from_list(ROWS))(
        [ROWS[row] for row in processes.get_shard_range(4)]
    )
    MultiVectorDenoisedMultipleNegativesRankingLoss(model, gather_across_devices=True)(
        collect_features(batch)
    ).backward()
    results["multi loss"] = np.mean(
        processes.gather(model[0].auto_model.embeddings.LayerNorm.weight.grad.numpy()), 0
    ).tolist()

    judge_calls, model = [], make_random_model(TEXTS)
    options = {"calibration": lambda q, _, d: judge_calls.append(q) or q[-1] == d[-1], "show_progress_bar": False}
    results["calibrated"] = HardNegativeMiner(model, PAIRS, DOCUMENTS, **options)(PAIRS[:])
    results["judge_calls"] = len(judge_calls)

    for name, options in {"sync": {}, "partial": {"reencode": 0.5}, "async": {"asynchronous": True}}.items():
        model, callback = make_random_model(TEXTS), ANCERefreshCallback(DOCUMENTS, **options)
        loss = DenoisedMultipleNegativesRankingLoss(model, gather_across_devices=True)
        trainer = make_trainer(
            model,
            PAIRS,
            output_directory,
            loss,
            [callback],
            per_device_train_batch_size=64 // processes.size,
            num_train_epochs=3,
            optim="sgd",
            learning_rate=1.0,
        )
        trainer.train()
        results[name] = {"negatives": callback.negatives(), "weights": model[0].table.tolist()}
        assert get_logged_values(trainer, "refresh")

    model = SentenceTransformer(model_path, device="cpu")
    batch = HardNegativeDataCollator(model, Dataset.from_list(ROWS))(
        [ROWS[row] for row in processes.get_shard_range(4)]
    )
    directions = ("query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc")
    wrapped = (
        model
        if processes.size == 1
        else DistributedDataParallel(model, broadcast_buffers=False, find_unused_parameters=True)
    )
    for loss_class in (DenoisedMultipleNegativesRankingLoss, CachedDenoisedMultipleNegativesRankingLoss):
        loss = loss_class(model, gather_across_devices=True, directions=directions)
        for module in loss.modules():
            if isinstance(module, loss_class | DenoisedMultipleNegativesRankingLoss):
                module.model = wrapped
        model.zero_grad()
        loss(collect_features(batch), None).backward()
        results[loss_class.__name__] = model[0].auto_model.embeddings.LayerNorm.weight.grad.tolist()
    return results


@pytest.fixture(scope="module")
def results(model_paths, tmp_path_factory):
    paths = [model_paths[name] for name in ("dense", "sparse", "multi")]
    output_directory = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    subprocess.run(
        [*launch, f"--master-port={port}", __file__, *paths, output_directory], check=True, timeout=400, env=environment
    )
    return run_workload(*paths, output_directory), [
        json.loads((output_directory / f"{rank}.json").read_text()) for rank in (0, 1)
    ]


def test_ranks_split_encoding_and_mine_identical_negatives(results):
    single_process, ranks = results
    assert sum(rank["encoded"] for rank in ranks) == pytest.approx(single_process["encoded"], abs=4)
    assert all(rank["auto"] == single_process["auto"] and rank["fused"] == single_process["fused"] for rank in ranks)


def test_only_rank_zero_calls_judge(results):
    single_process, ranks = results
    assert [rank["judge_calls"] for rank in ranks] == [200, 0]
    assert all(rank["calibrated"] == single_process["calibrated"] for rank in ranks)


@pytest.mark.parametrize("name", ["bm25", "sparse", "multi", "multi loss"])
def test_other_model_types_match_single_process(results, name):
    single_process, ranks = results
    assert np.abs(single_process[name]).max() > 1e-3
    for rank in ranks:
        np.testing.assert_allclose(rank[name], single_process[name], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("mode", ["sync", "partial"])
def test_training_with_refreshes_matches_single_process(results, mode):
    single_process, ranks = results
    for rank in ranks:
        assert rank[mode]["negatives"] == single_process[mode]["negatives"]
        np.testing.assert_allclose(rank[mode]["weights"], single_process[mode]["weights"], atol=1e-4)


def test_ranks_swap_asynchronous_negatives_together(results):
    assert results[1][0]["async"] == results[1][1]["async"]


@pytest.mark.parametrize("loss", [DenoisedMultipleNegativesRankingLoss, CachedDenoisedMultipleNegativesRankingLoss])
def test_gathered_gradients_match_single_process(results, loss):
    single_process, ranks = results
    assert np.abs(single_process[loss.__name__]).max() > 1e-3
    for rank in ranks:
        np.testing.assert_allclose(rank[loss.__name__], single_process[loss.__name__], atol=1e-4)


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    Path(sys.argv[-1], f"{dist.get_rank()}.json").write_text(json.dumps(run_workload(*sys.argv[1:])))
    dist.destroy_process_group()
