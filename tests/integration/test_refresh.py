"""The callback on the real trainer."""

import copy
import multiprocessing
import os
import re
import shutil
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from datasets import DatasetDict
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.sentence_transformer.modules import Pooling, Router, StaticEmbedding
from support.training import get_logged_values, make_trainer, record_batches
from transformers import TrainerCallback

from st_hardneg import (
    ANCERefreshCallback,
    CachedDenoisedMultipleNegativesRankingLoss,
    DenoisedMultipleNegativesRankingLoss,
    HardNegativeDataCollator,
    HardNegativeMiner,
    LossStatisticsCallback,
)
from st_hardneg.encoding.dense_encoder import DenseEncoder
from st_hardneg.integration import memory_check
from st_hardneg.integration.model_access import create_model_access

TOP_SAMPLING = {"num_negatives": 2, "sampling": "top", "rank_window": (0, 10)}


class StepEndCallback(TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_step_end(self, args, state, control, **kwargs):
        self.action(state.global_step)


def decode_texts(model, texts):
    return tuple(model.tokenizer.batch_decode(model.preprocess(list(texts))["input_ids"], skip_special_tokens=True))


@pytest.mark.parametrize(
    ("start_method", "count", "persistent"),
    [(None, 0, False), ("forkserver", 2, True), ("fork", 1, False), ("spawn", 1, True)],
)
def test_each_step_gets_the_live_models_negatives(
    model, pairs, corpus, tmp_path, request, start_method, count, persistent
):
    # The upstream trainer ignores dataloader_multiprocessing_context.
    multiprocessing.set_start_method(start_method, force=True)
    request.addfinalizer(lambda: multiprocessing.set_start_method(None, force=True))
    workers = {"dataloader_num_workers": count, "dataloader_persistent_workers": persistent}
    expected = {}

    def mine_offline(step):
        if step % 2 == 0:
            mined = pairs.map(
                HardNegativeMiner(model, pairs, corpus, show_progress_bar=False, **TOP_SAMPLING), batched=True
            )
            expected[step] = {decode_texts(model, row.values()) for row in mined}

    mine_offline(0)
    callbacks = [ANCERefreshCallback(corpus, every=2, **TOP_SAMPLING), StepEndCallback(mine_offline)]
    trainer = make_trainer(model, pairs, tmp_path, callbacks=callbacks, num_train_epochs=2, **workers)
    batches = record_batches(trainer)
    trainer.train()
    assert len(batches) == 6 and expected[0] != expected[2] != expected[4]
    assert all(set(batch) <= expected[step - step % 2] for step, batch in enumerate(batches))
    assert pairs.column_names == ["anchor", "positive"]
    assert [step for step, _ in get_logged_values(trainer, "overlap")] == [2, 4]
    assert all(0 < value < 1 for _, value in get_logged_values(trainer, "overlap"))
    assert all(len(get_logged_values(trainer, name)) == 3 for name in ("rejection_rate", "masked_share", "seconds"))


@pytest.mark.parametrize(
    ("options", "arguments", "steps"),
    [
        ({}, {"num_train_epochs": 2}, [0, 3]),
        ({}, {"per_device_train_batch_size": 8}, [0, 2, 4]),
        ({"every": "epoch", "start": 1}, {"num_train_epochs": 2, "gradient_accumulation_steps": 2}, [1, 2]),
        ({"every": "auto", "min_overlap": 0.01}, {}, [0]),
        ({"every": "auto", "min_overlap": 1.0}, {"learning_rate": 2e-3}, [0, 1, 2]),
    ],
)
def test_refresh_follows_the_schedule(model, pairs, tmp_path, options, arguments, steps):
    trainer = make_trainer(
        model, pairs, tmp_path, callbacks=[ANCERefreshCallback(num_negatives=1, **options)], **arguments
    )
    batches = record_batches(trainer)
    trainer.train()
    assert [step for step, _ in get_logged_values(trainer, "refresh")] == steps
    assert "train_loss" in trainer.state.log_history[-1]
    assert len(batches[0][0]) == (2 if "start" in options else 3) and len(batches[-1][0]) == 3


def test_suspects_are_masked_in_the_batch(model, pairs, tmp_path):
    def measure_masked_fractions(**options):
        trainer = make_trainer(
            model,
            pairs,
            tmp_path,
            callbacks=[ANCERefreshCallback(**TOP_SAMPLING | options)],
            max_steps=1,
            learning_rate=0,
        )
        trainer.train()
        return get_logged_values(trainer, "batch_masked_share")[0][1], get_logged_values(trainer, "masked_share")[0][1]

    vetoing, lenient = (
        measure_masked_fractions(judges=[lambda query, _, document: query.split()[-1] in document]),
        measure_masked_fractions(),
    )
    assert vetoing[0] > 2 * lenient[0] and vetoing[1] > 2 * lenient[1]


def flatten_weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.fixture(scope="module")
def noisy_model(model_path):
    return SentenceTransformer(
        model_path, config_kwargs={"hidden_dropout_prob": 0.1, "num_hidden_layers": 1}, device="cpu"
    )


@pytest.mark.parametrize("options", [{}, {"every": 2}, {"every": 2, "reencode": 0.5}])
def test_resumed_run_matches_an_uninterrupted_run(noisy_model, pairs, corpus, tmp_path, options):
    def run_training(directory, checkpoint=None, **arguments):
        model = copy.deepcopy(noisy_model)
        model[0].auto_model.embeddings.requires_grad_(False)
        callback = ANCERefreshCallback(corpus, num_negatives=2, **options)
        trainer = make_trainer(
            model, pairs, tmp_path / directory, callbacks=[callback], num_train_epochs=2, **arguments
        )
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        return flatten_weights(model)

    uninterrupted = run_training("first", save_strategy="steps", save_steps=1)
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    for step in (2, 3):  # in mid-epoch, and at an epoch's end
        assert torch.equal(run_training("second", f"{moved}/checkpoint-{step}"), uninterrupted)
    shutil.rmtree(moved)


def test_unusable_checkpoint_mines_again_unless_the_data_changed(model, pairs, corpus, tmp_path, caplog):
    def resume(corpus):
        caplog.clear()
        trainer = make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback(corpus, every=9)], max_steps=2)
        trainer.train(resume_from_checkpoint=True)
        return [step for step, _ in get_logged_values(trainer, "refresh")]

    options = {"max_steps": 1, "save_strategy": "steps", "save_only_model": True}
    make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback(corpus)], **options).train()
    (stored,) = tmp_path.glob("checkpoint-1/hard_negatives/*")
    assert resume(corpus) == [0]
    with pytest.raises(ValueError, match="another corpus"):
        resume(corpus[:-1])
    stored.write_bytes(re.sub(rb'(?<=version\\": )\d', b"9", stored.read_bytes()))
    with pytest.raises(ValueError, match="format 9"):
        resume(corpus)
    stored.write_bytes(stored.read_bytes()[:-9])
    assert resume(corpus) == [0, 1] and "is damaged" in caplog.text
    stored.unlink()
    assert resume(corpus) == [0, 1] and "They are mined again" in caplog.text


def test_negatives_are_saved_before_checkpoints_are_pushed_or_rotated(model, pairs, tmp_path, monkeypatch):
    seen = []

    def count_saved_results(output_dir, **_):
        seen.append(len(list(tmp_path.glob("checkpoint-*/hard_negatives/*.safetensors"))))
        assert "hard_negatives" in trainer._checkpoint_push_skip_names(output_dir)

    monkeypatch.setattr("transformers.trainer.rotate_checkpoints", count_saved_results)
    options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "save_only_model": True}
    trainer = make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback()], **options)
    trainer.train()
    assert seen == [1, 2]


def test_preempted_run_resumes_with_its_negatives(model, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def preempt(step):
        (jit,) = (callback for callback in first.callback_handler.callbacks if hasattr(callback, "jit_manager"))
        jit.jit_manager.is_checkpoint_requested = True

    before, after = ANCERefreshCallback(every=9), ANCERefreshCallback(every=9)
    first = make_trainer(
        model, pairs, tmp_path, callbacks=[before, StepEndCallback(preempt)], enable_jit_checkpoint=True
    )
    assert first.train().global_step < 3
    second = make_trainer(model, pairs, tmp_path, callbacks=[after])
    assert second.train(resume_from_checkpoint=True).global_step == 3
    assert len(get_logged_values(second, "refresh")) == 1 and after.negatives() == before.negatives()


def train_until_killed(model_path, pairs, directory, during):
    def kill_process(*_, **__):
        if trainer and trainer.state.global_step == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    torch.set_num_threads(1)
    model, trainer = SentenceTransformer(model_path, device="cpu"), None
    if during == "encoding":
        model[0].register_forward_hook(lambda *_: None if model.training else kill_process())
    if during == "saving":
        os.fsync = kill_process
    callback = ANCERefreshCallback(judges=[lambda *_: bool(kill_process())] if during == "judging" else [], every=2)
    trainer = make_trainer(model, pairs, directory, callbacks=[callback], save_strategy="steps", save_steps=1)
    trainer.train()


@pytest.mark.parametrize("during", ["encoding", "judging", "saving"])
def test_killed_run_restarts_to_the_same_weights(model, model_path, pairs, tmp_path, during):
    def train(model, checkpoint=None):
        make_trainer(model, pairs, tmp_path / "out", callbacks=[ANCERefreshCallback(every=2)]).train(checkpoint)
        return flatten_weights(model)

    killed = multiprocessing.Process(target=train_until_killed, args=(model_path, pairs, tmp_path / "out", during))
    killed.start()
    killed.join()
    assert killed.exitcode == -signal.SIGKILL
    # The trainer's own state goes last, so a checkpoint that was cut short lacks it.
    checkpoint = max(tmp_path.glob("out/*/trainer_state.json")).parent
    assert checkpoint.name == ("checkpoint-1" if during == "saving" else "checkpoint-2")
    assert torch.equal(train(copy.deepcopy(model), str(checkpoint)), train(model))


@pytest.mark.parametrize(("existing", "column_count"), [("keep", 5), ("replace", 4)])
@pytest.mark.parametrize("collate", [False, True])
def test_dataset_negatives_prompts_and_metadata_reach_the_batch(
    model, pairs, tmp_path, monkeypatch, existing, column_count, collate
):
    data = pairs.add_column("contradiction", [f"never {text}" for text in pairs["anchor"]]).add_column(
        "doc_id", ["7"] * 48
    )
    prompts, encode = set(), DenseEncoder.__call__
    monkeypatch.setattr(
        DenseEncoder,
        "__call__",
        lambda self, texts: (
            prompts.add((self.format.prompt, "how" in model.tokenizer.decode(texts[0]))) or encode(self, texts)
        ),
    )
    trainer = make_trainer(
        model,
        data,
        tmp_path,
        callbacks=[ANCERefreshCallback(num_negatives=2, existing=existing)],
        max_steps=1,
        collator=HardNegativeDataCollator(model, data) if collate else None,
        prompts={"anchor": "ask ", "positive": "tell "},
    )
    batches = record_batches(trainer)
    trainer.train()
    assert prompts == {("ask ", True), ("tell ", False)}
    for anchor, *documents in batches[0]:
        assert anchor.startswith("ask") and all(text.startswith("tell") for text in documents)
        assert len(documents) == column_count - 1
        assert existing == "replace" or documents[1] == "tell never" + anchor.removeprefix("ask")
    assert get_logged_values(trainer, "alpha_masked_share")[0][1] == 0


@pytest.mark.parametrize("per_dataset_losses", [False, True])
def test_only_named_datasets_are_mined(model, pairs, corpus, tmp_path, per_dataset_losses):
    data = DatasetDict({"other": pairs.select(range(5)), "mined": pairs.select(range(7))})
    loss = {"mined": DenoisedMultipleNegativesRankingLoss(model), "other": losses.MultipleNegativesRankingLoss(model)}
    callback = ANCERefreshCallback({"mined": corpus}, num_negatives=3)
    trainer = make_trainer(model, data, tmp_path, loss if per_dataset_losses else None, [callback])
    batches = record_batches(trainer)
    trainer.train()
    assert sorted((len(batch), len(batch[0])) for batch in batches) == [(5, 2), (7, 5)]
    assert get_logged_values(trainer, "mined/refresh") and callback.reports["mined"].rows == 7


def test_shared_loss_is_logged_under_both_datasets(model, pairs, tmp_path):
    data = DatasetDict({name: pairs.select(range(4)) for name in "ab"})
    loss = dict.fromkeys(data, DenoisedMultipleNegativesRankingLoss(model))
    trainer = make_trainer(model, data, tmp_path, loss, [ANCERefreshCallback({"a": None})])
    trainer.train()
    assert get_logged_values(trainer, "a+b/batch_masked_share") and not get_logged_values(
        trainer, "a/batch_masked_share"
    )


def test_evaluation_is_not_mined_and_a_second_run_works(model, pairs, tmp_path):
    callbacks = [ANCERefreshCallback(iter(pairs["positive"])), LossStatisticsCallback()]
    options = {"eval_strategy": "epoch", "batch_sampler": "no_duplicates", "logging_steps": 1, "learning_rate": 0}
    trainer = make_trainer(model, pairs, tmp_path, callbacks=callbacks, eval_dataset=pairs.select(range(8)), **options)
    before = trainer.evaluate()["eval_loss"]
    for _ in range(2):
        trainer.train()
        assert [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log] == [before]
        assert [step for step, value in get_logged_values(trainer, "mined_gradient_share") if 0 < value < 1] == [
            1,
            2,
            3,
        ]


def build_setup(setup, model, pairs):
    arguments, loss = {}, None
    if setup == "transform":
        rows = pairs[:]
        pairs = pairs.add_column("row", range(48)).select_columns("row")
        pairs.set_transform(lambda batch: {name: [rows[name][n] for n in batch["row"]] for name in rows})
    elif setup == "router":
        model = SentenceTransformer(modules=[Router({m: [model[0], Pooling(384, m)] for m in ("cls", "mean")})])
        arguments = {"router_mapping": {"anchor": "cls", "positive": "mean"}}
    elif setup == "static":
        model = SentenceTransformer(modules=[StaticEmbedding(model.tokenizer, embedding_dim=16)])
    elif setup == "lora":
        model.add_adapter(LoraConfig(r=2))
    elif setup == "cached matryoshka":
        loss = losses.MatryoshkaLoss(
            model, CachedDenoisedMultipleNegativesRankingLoss(model, mini_batch_size=8), [384, 32]
        )
    elif setup == "adaptive layers":
        loss = losses.Matryoshka2dLoss(model, DenoisedMultipleNegativesRankingLoss(model), [384, 32])
    elif setup == "compile":
        arguments = {"torch_compile": True, "torch_compile_backend": "eager"}
    else:
        arguments = {setup: True}
    return model, pairs, loss, arguments


SETUPS = ["transform", "router", "static", "lora", "cached matryoshka", "adaptive layers", "compile", "bf16"]


@pytest.mark.parametrize("setup", [*SETUPS, "gradient_checkpointing"])
def test_callback_supports_common_training_setups(model, pairs, tmp_path, setup):
    row_count = 4 if setup == "bf16" else 48  # many CPUs emulate bf16 slowly
    model, pairs, loss, arguments = build_setup(setup, model, pairs.select(range(row_count)))
    before, column_counts = flatten_weights(model), []
    trainer = make_trainer(
        model, pairs, tmp_path, loss, [ANCERefreshCallback(num_negatives=2)], max_steps=2, **arguments
    )
    trainer.loss.register_forward_pre_hook(lambda _, inputs: column_counts.append(len(inputs[0])))
    assert 0 < trainer.train().training_loss < 30
    assert column_counts == [4, 4]
    assert flatten_weights(model).isfinite().all() and not torch.equal(flatten_weights(model), before)


def test_upstream_loss_gets_negatives_and_a_warning(model, pairs, tmp_path, caplog):
    trainer = make_trainer(
        model, pairs, tmp_path, losses.MultipleNegativesRankingLoss(model), [ANCERefreshCallback()], max_steps=1
    )
    batches = record_batches(trainer)
    trainer.train()
    assert len(batches[0][0]) == 6
    assert "batch masks are not used" in caplog.text


def test_saved_model_loads_without_the_plugin_and_its_card_names_the_loss(model, pairs, tmp_path):
    loss = DenoisedMultipleNegativesRankingLoss(model, beta=0.5)
    make_trainer(model, pairs, tmp_path, loss, [ANCERefreshCallback()], max_steps=1).train()
    model.save(str(tmp_path / "model"))
    card = (tmp_path / "model/README.md").read_text()
    assert "DenoisedMultipleNegativesRankingLoss" in card and '"beta": 0.5' in card
    assert not any("st_hardneg" in path.read_text() for path in (tmp_path / "model").rglob("*.json"))
    np.testing.assert_allclose(SentenceTransformer(str(tmp_path / "model")).encode("a"), model.encode("a"), atol=1e-6)


def test_unsupported_setups_raise(model, pairs, tmp_path):
    def train(data=pairs, callbacks=None, **arguments):
        make_trainer(
            model, data, tmp_path, callbacks=callbacks or [ANCERefreshCallback()], max_steps=2, **arguments
        ).train()

    with pytest.raises(TypeError, match="needs every query in advance"):
        train(pairs.to_iterable_dataset())
    with pytest.raises(ValueError, match="Name those to mine"):
        train(DatasetDict({"a": pairs}))
    with pytest.raises(ValueError, match="Did you mean 'pairs'"):
        train(DatasetDict({"pairs": pairs}), [ANCERefreshCallback({"pair": None})])
    with pytest.raises(ValueError, match="would never mine"):
        train(callbacks=[ANCERefreshCallback(start=2)])
    with pytest.raises(ValueError, match="two ANCERefreshCallbacks"):
        train(callbacks=[ANCERefreshCallback(), ANCERefreshCallback()])
    with pytest.raises(ValueError, match="every=0"):
        ANCERefreshCallback(every=0)
    for flag in ("is_fsdp_enabled", "is_deepspeed_enabled"):
        sharded = SimpleNamespace(**{"is_fsdp_enabled": False, "is_deepspeed_enabled": False, flag: True})
        with pytest.raises(ValueError, match="FSDP or DeepSpeed"):
            create_model_access(sharded, asynchronous=False)
    trainer = make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback()])
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(pairs, 4, collate_fn=trainer.data_collator)
    with pytest.raises(RuntimeError, match="cannot reach the batches"):
        trainer.train()


def test_nan_embeddings_stop_the_run_and_preserve_the_negatives(model, pairs, tmp_path):
    callback, expected = ANCERefreshCallback(every=1), {}

    def corrupt_weights(_):
        expected.update(callback.negatives())
        model[0].auto_model.embeddings.LayerNorm.weight.data.fill_(torch.nan)

    with pytest.raises(FloatingPointError, match="NaN or infinite embeddings"):
        make_trainer(model, pairs, tmp_path, callbacks=[callback, StepEndCallback(corrupt_weights)]).train()
    assert callback.negatives() == expected and len(expected) == 48


def test_out_of_memory_fails_early_for_training_and_is_retried_for_mining(model, pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(memory_check, "MIN_DOCUMENTS", 1)
    limit, encoded = {False: 10, True: 999}, []

    def limit_batch_size(_, inputs):
        if len(inputs[0]["input_ids"]) > limit[torch.is_grad_enabled()]:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")
        assert model.training == torch.is_grad_enabled()  # or gradient checkpointing would be off in the memory check
        encoded.append(not torch.is_grad_enabled())

    trainer = make_trainer(model, pairs, tmp_path, callbacks=[ANCERefreshCallback()], max_steps=1)
    model.register_forward_pre_hook(limit_batch_size)
    assert trainer.train().global_step == 1 and any(encoded)
    limit[True] = 0
    encoded.clear()
    with pytest.raises(torch.OutOfMemoryError, match="16 rows with 4 negatives"):
        trainer.train()
    assert not any(encoded)


def get_refresh_threads():
    return [thread for thread in threading.enumerate() if thread.name == "st-hardneg-refresh"]


@pytest.mark.parametrize("bf16", [False, True])
def test_asynchronous_refresh_uses_a_snapshot_and_applies_atomically(model, pairs, corpus, tmp_path, monkeypatch, bf16):
    step_finished, expected, encode = threading.Event(), {}, DenseEncoder.__call__
    pairs, corpus = pairs.select(range(4)), corpus[:12]  # many CPUs emulate bf16 slowly

    def encode_after_event(self, texts):
        if threading.current_thread() is not threading.main_thread():
            assert step_finished.wait(60) and self.autocast == (torch.bfloat16 if bf16 else None)
        return encode(self, texts)

    def control_refresh(step):
        if step == 2:
            expected["model"] = SentenceTransformer(modules=copy.deepcopy(list(model)))
        if step == 3:
            step_finished.set()
            get_refresh_threads()[0].join()

    monkeypatch.setattr(DenseEncoder, "__call__", encode_after_event)
    callback = ANCERefreshCallback(corpus, every=2, asynchronous=True, device="cpu", **TOP_SAMPLING)
    trainer = make_trainer(
        model, pairs, tmp_path, callbacks=[callback, StepEndCallback(control_refresh)], max_steps=4, bf16=bf16
    )
    trainer.train()
    assert get_logged_values(trainer, "age_steps") == [(0, 0), (3, 1)]
    with torch.autocast("cpu", enabled=bf16):
        mined = pairs.map(HardNegativeMiner(expected["model"], pairs, corpus, **TOP_SAMPLING), batched=True)
    assert callback.negatives() == {row["anchor"]: [row["negative_1"], row["negative_2"]] for row in mined}
    assert not get_refresh_threads()


def test_failed_asynchronous_refresh_raises(model, pairs, tmp_path):
    def judge(*_):
        return threading.current_thread() is not threading.main_thread() and 1 / 0

    callbacks = [
        ANCERefreshCallback(every=1, asynchronous=True, judges=[judge]),
        StepEndCallback(lambda _: [w.join() for w in get_refresh_threads()]),
    ]
    with pytest.raises(RuntimeError, match="refresh started at step 1 failed: ZeroDivisionError"):
        make_trainer(model, pairs, tmp_path, callbacks=callbacks).train()


def test_asynchronous_refresh_stops_when_training_raises(model, pairs, tmp_path, monkeypatch):
    crashed, calls, encode = threading.Event(), [], DenseEncoder.__call__

    def encode_after_event(self, texts):
        if threading.current_thread() is not threading.main_thread():
            calls.append(crashed.wait(60))
        return encode(self, texts)

    monkeypatch.setattr(DenseEncoder, "__call__", encode_after_event)
    callbacks = [ANCERefreshCallback(every=1, asynchronous=True), StepEndCallback(lambda step: 1 / (2 - step))]
    with pytest.raises(ZeroDivisionError):
        make_trainer(model, pairs, tmp_path, callbacks=callbacks).train()
    (worker,) = get_refresh_threads()
    crashed.set()
    worker.join(60)
    assert not get_refresh_threads() and calls == [True]  # it never went on to the corpus


@pytest.mark.parametrize("integration", ["callback", "collator"])
def test_missing_negatives_ids_and_lists_train_and_evaluate(model, pairs, tmp_path, integration):
    data = pairs.add_column("negative", [None, "a cat"] * 24).add_column("id", list(range(48)))
    data = data.add_column("negatives", [["a dog", "a fish"], None, ["a bird"]] * 16)
    components = (
        {"callbacks": [ANCERefreshCallback()]}
        if integration == "callback"
        else {"collator": HardNegativeDataCollator(model, data)}
    )
    trainer = make_trainer(
        model,
        data,
        tmp_path,
        eval_dataset=data.select(range(6)),
        eval_strategy="steps",
        eval_steps=1,
        max_steps=1,
        **components,
    )
    trainer.train()
    (during,) = (log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log)
    assert trainer.evaluate()["eval_loss"] == during > 0
    copy.deepcopy(model).save(str(tmp_path / "saved"))
    assert "a cat" in (tmp_path / "saved/README.md").read_text()


def test_empty_rows_and_excluded_dataset_negatives_are_not_trained_on(model, pairs, tmp_path):
    def veto_first_query(query, positive, document):
        return query == pairs[0]["anchor"]

    data = pairs.select(range(8)).add_column("negative", ["a secret", *["a cat"] * 7])
    callback = ANCERefreshCallback(exclude=["a secret"], judges=veto_first_query, num_negatives=1)
    trainer = make_trainer(model, data, tmp_path, callbacks=[callback], max_steps=1)
    batches = record_batches(trainer)
    assert trainer.train().training_loss > 0
    assert callback.negatives()[pairs[0]["anchor"]] == [""] and "a secret" not in str(batches)


@pytest.mark.parametrize("denoised", [False, True])
@pytest.mark.parametrize("integration", ["callback", "collator"])
def test_batch_metadata_does_not_reach_the_model(model, pairs, tmp_path, denoised, integration):
    model.tokenizer.padding_side, seen = "left", set()
    loss = (DenoisedMultipleNegativesRankingLoss if denoised else losses.MultipleNegativesRankingLoss)(model)
    components = (
        {"callbacks": [ANCERefreshCallback()]}
        if integration == "callback"
        else {"collator": HardNegativeDataCollator(model)}
    )
    model[0].register_forward_pre_hook(lambda _, inputs: seen.update(inputs[0]))
    make_trainer(model, pairs, tmp_path, loss, max_steps=1, **components).train()
    assert "input_ids" in seen and not [name for name in seen if "hardneg" in name]
