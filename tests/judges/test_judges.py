"""Function judges: validation, concurrency, caching and budgets."""

import asyncio
import re
import sqlite3
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from datasets import Dataset
from support.training import make_random_model, make_trainer

from st_hardneg import ANCERefreshCallback, HardNegativeMiner
from st_hardneg.judges.concurrency import NoResultError

DOCUMENTS = [f"document {n}" for n in range(200)]
PAIRS = Dataset.from_dict({"query": [f"query {n}" for n in range(64)], "positive": DOCUMENTS[:64]})
MODEL = make_random_model([*DOCUMENTS, *PAIRS["query"]])


def mine_negatives(judges, pairs=PAIRS, **options):
    miner = HardNegativeMiner(
        MODEL, pairs, DOCUMENTS, judges=judges, rank_window=(0, 8), show_progress_bar=False, **options
    )
    return miner(pairs[:])


def is_odd(query, positive, document):
    return int(document.split()[1]) % 2 == 1


class CountingJudge:
    """Counts its calls, and raises TimeoutError after `limit` of them."""

    limit, cache_key = np.inf, "odd documents"

    def __init__(self):
        self.calls = Counter()

    def __call__(self, query, positive, document):
        if self.calls.total() >= self.limit:
            raise TimeoutError("The service did not respond.")
        self.calls[query, document] += 1
        return is_odd(query, positive, document)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("result", ["no", None, 0.3, 2, [True], np.array([True, False])], ids=repr)
def test_invalid_verdict_raises_on_first_call(result, is_async):
    calls = []

    def judge(*texts):
        calls.append(texts)
        return asyncio.sleep(0, result) if is_async else result

    with pytest.raises(TypeError, match="a verdict is True"):
        mine_negatives(judge)
    assert len(calls) == 1


def test_judge_object_verdicts_are_validated():
    judge = type("StringJudge", (), {"name": "strings", "vetoes": lambda _, candidates: ["no"] * len(candidates)})()
    with pytest.raises(TypeError, match="'strings' returned 'no'"):
        mine_negatives(judge)


@pytest.mark.parametrize("verdict_type", [np.bool_, int, torch.tensor])
def test_boolean_scalars_are_valid_verdicts(verdict_type):
    assert mine_negatives(lambda *texts: verdict_type(is_odd(*texts))) == mine_negatives(is_odd)


def test_async_judge_respects_concurrency_inside_running_event_loop():
    running, max_running = 0, 0

    async def judge(*texts):
        nonlocal running, max_running
        running += 1
        max_running = max(max_running, running)
        await asyncio.sleep(0.005)
        running -= 1
        return is_odd(*texts)

    async def run_in_event_loop():
        return mine_negatives(judge, judge_concurrency=5)

    assert asyncio.run(run_in_event_loop()) == mine_negatives(is_odd)
    assert 1 < max_running <= 5


def test_refreshes_and_calibration_share_cached_verdicts(tmp_path):
    calls = Counter()

    def judge(query, _, document):
        calls[query, document] += 1
        return document.endswith("11")

    callback = ANCERefreshCallback(DOCUMENTS, judges=judge, calibration=judge, every=1)
    make_trainer(make_random_model([*DOCUMENTS, *PAIRS["query"]]), PAIRS, tmp_path, callbacks=[callback]).train()
    assert len(calls) > 256 and set(calls.values()) == {1}


def test_judge_receives_only_the_most_similar_positive():
    pairs, calls = Dataset.from_dict({"query": ["query 0"] * 10, "positive": DOCUMENTS[10:20]}), []
    mine_negatives(lambda *texts: calls.append(texts) or False, pairs, exclude=DOCUMENTS[:100])
    assert len(calls) == 4 and all(document.startswith(positive) for _, positive, document in calls)


@pytest.mark.parametrize("is_async", [False, True])
def test_timeout_preserves_completed_verdicts(is_async, tmp_path, monkeypatch):
    class AsyncCountingJudge(CountingJudge):
        async def __call__(self, *texts):
            result = CountingJudge.__call__(self, *texts)
            return await asyncio.sleep(0.002, result)

    first, second, third = ((AsyncCountingJudge if is_async else CountingJudge)() for _ in range(3))
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(CountingJudge, "limit", 100)
        mine_negatives(first, cache_dir=tmp_path)
    assert (
        mine_negatives(second, cache_dir=tmp_path)
        == mine_negatives(third, cache_dir=tmp_path)
        == mine_negatives(is_odd)
    )
    assert len(first.calls) == 100 and second.calls and not first.calls & second.calls and not third.calls
    assert b"query 1" not in (tmp_path / "verdicts-1.sqlite").read_bytes()


class SuffixJudge:
    """Its behavior depends on a class attribute, which no inspection of an instance or of its code shows."""

    suffix = "1"

    def __init__(self, cache_key=None):
        self.cache_key, self.call_count = cache_key, 0

    def __call__(self, query, positive, document):
        self.call_count += 1
        return document.endswith(self.suffix)


def test_judge_without_cache_key_is_called_again(tmp_path, monkeypatch, caplog):
    first, changed = SuffixJudge(), SuffixJudge()
    first_rows = mine_negatives(first, cache_dir=tmp_path)
    assert "has no cache_key" in caplog.text and "stored:" not in caplog.text
    monkeypatch.setattr(SuffixJudge, "suffix", "2")
    assert mine_negatives(changed, cache_dir=tmp_path) == mine_negatives(SuffixJudge()) != first_rows

    ((key, count),) = re.findall(r'cache_key = "(stored:\w+)"  # (\d+) verdicts', caplog.text)
    assert mine_negatives(resumed := SuffixJudge(key), cache_dir=tmp_path) == first_rows
    assert (resumed.call_count, int(count)) == (0, first.call_count)


def test_only_the_same_cache_key_reuses_verdicts(tmp_path, caplog):
    judges = [SuffixJudge(key) for key in ("v1", "v1", "v2")]
    for judge in judges:
        mine_negatives(judge, cache_dir=tmp_path)
    assert judges[0].call_count == judges[2].call_count > judges[1].call_count == 0
    mine_negatives(SuffixJudge())  # without cache_dir
    assert "has no cache_key" not in caplog.text
    with pytest.raises(TypeError, match="Set it to a string"):
        mine_negatives(SuffixJudge(lambda: "v1"))


def test_refused_candidates_are_counted_once_and_not_vetoed(caplog):
    calls = Counter()

    def judge(query, positive, document):
        calls[query, document] += 1
        if query in ("query 0", "query 1"):
            raise NoResultError("Filtered.")
        return is_odd(query, positive, document)

    rows = mine_negatives(judge, num_negatives=2)
    assert rows == mine_negatives(lambda query, *texts: int(query[6:]) > 1 and is_odd(query, *texts), num_negatives=2)
    assert "no verdict in 4 of its" in caplog.text and set(calls.values()) == {1}


def test_budget_limits_calls_across_refreshes(tmp_path, caplog):
    judge = CountingJudge()
    callback = ANCERefreshCallback(DOCUMENTS, judges=judge, judge_budget=300, every=1)
    make_trainer(make_random_model([*DOCUMENTS, *PAIRS["query"]]), PAIRS, tmp_path, callbacks=[callback]).train()
    assert judge.calls.total() == 300 and caplog.text.count("judge_budget is exhausted") == 1
    vetoed = {pair for pair in judge.calls if is_odd("", "", pair[1])}
    assert not vetoed & {(query, text) for query, texts in callback.negatives().items() for text in texts}


def test_corrupt_verdict_store_raises_and_is_not_modified(tmp_path):
    (path := tmp_path / "verdicts-1.sqlite").write_text("not a database " * 99)
    with pytest.raises(OSError, match="Move it"):
        mine_negatives(is_odd, cache_dir=tmp_path)
    assert path.read_text() == "not a database " * 99


def test_write_error_names_the_verdict_store(tmp_path):
    def judge(*texts):
        with closing(sqlite3.connect(tmp_path / "verdicts-1.sqlite", autocommit=True)) as database:
            database.execute("DROP TABLE verdicts")
        return True

    with pytest.raises(OSError, match=r"Cannot read or write .*verdicts-1\.sqlite"):
        mine_negatives(judge, cache_dir=tmp_path)
