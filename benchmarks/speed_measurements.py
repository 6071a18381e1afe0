"""What the speed benchmark times on one side: a step, a cached step, the first mining and a whole run."""

import time
from dataclasses import dataclass

import numpy as np
import torch
from common import run_trainer
from sentence_transformers.sentence_transformer.losses import (
    CachedMultipleNegativesRankingLoss,
    MultipleNegativesRankingLoss,
)
from sentence_transformers.util import mine_hard_negatives
from speed_models import (
    create_model,
    embed_by_hash,
    enable_flash_attention,
    get_layers,
)
from transformers import TrainerCallback

from st_hardneg import (
    ANCERefreshCallback,
    CachedDenoisedMultipleNegativesRankingLoss,
    DenoisedMultipleNegativesRankingLoss,
    HardNegativeMiner,
)

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
NEGATIVE_COUNT = 4
FIXED_NEGATIVES = {"rank_window": (0, NEGATIVE_COUNT), "sampling": "top", "veto_overlap": False}
WHOLE_CORPUS = {"mine_from": "corpus"}  # as the upstream miner does; our default may encode fewer documents
WARM_UP_STEPS = 10 if ON_GPU else 1
LONG_RUN_STEPS = 100_000


@dataclass(frozen=True)
class Side:
    """One way to train. All use bfloat16 autocast on a GPU."""

    is_ours: bool = False
    is_tuned: bool = True  # loader workers, and no cuDNN attention; for mining, bfloat16 weights and large batches
    uses_flash_attention: bool = False
    is_compiled: bool = False  # each layer, with dynamic shapes
    run_steps: int = LONG_RUN_STEPS  # the length of the run whose first steps are timed


SIDES = {
    "upstream": Side(is_tuned=False),
    "upstream tuned": Side(),
    "upstream compiled": Side(is_compiled=True),
    "upstream flash": Side(uses_flash_attention=True),
    "upstream flash compiled": Side(uses_flash_attention=True, is_compiled=True),
    "ours, short run": Side(is_ours=True, run_steps=300),
    "ours": Side(is_ours=True),
}


def read_clock(synchronize=True):
    """Return the wall-clock time on a GPU. On a CPU, return the CPU time, which other processes hardly disturb."""
    if ON_GPU and synchronize:
        torch.cuda.synchronize()
    return time.perf_counter() if ON_GPU else time.process_time()


class StepTimer(TrainerCallback):
    """Stops the run after `step_count` steps. It does not synchronize, since the trainer does so at each step."""

    def __init__(self, step_count):
        self.step_count, self.times = step_count, []

    def on_step_end(self, args, state, control, **kwargs):
        self.times.append(read_clock(synchronize=False))
        control.should_training_stop |= len(self.times) == self.step_count


class Benchmark:
    """The measurements of one side on one shape."""

    def __init__(self, shape, side, tokenizer, texts, args):
        self.shape, self.side, self.tokenizer, self.texts, self.args = shape, side, tokenizer, texts, args

    def create_model(self, layer_count=None):
        model = create_model(self.shape, self.tokenizer, self.args.tokens, DEVICE, layer_count or self.args.layers)
        if self.side.uses_flash_attention:
            enable_flash_attention(model)
        for layer in get_layers(model) if self.side.is_compiled else ():
            layer.compile(dynamic=True)
        return model

    def train(self, model, rows, callbacks, batch_size, is_cached=False, **arguments):
        if is_cached:
            loss_class = (
                CachedDenoisedMultipleNegativesRankingLoss if self.side.is_ours else CachedMultipleNegativesRankingLoss
            )
            loss = loss_class(model, mini_batch_num_tokens=self.args.token_budget if self.side.is_tuned else None)
        else:
            loss = (DenoisedMultipleNegativesRankingLoss if self.side.is_ours else MultipleNegativesRankingLoss)(model)
        arguments |= {"per_device_train_batch_size": batch_size, "dataloader_num_workers": self.get_worker_count()}
        run_trainer(model, rows, loss, callbacks, bf16=ON_GPU, **arguments)

    def get_worker_count(self):
        return self.args.workers if self.side.is_tuned else 0

    def time_step(self, text_type, is_cached=False, layer_count=None, step_count=None):
        """Return the median step's seconds, and the operations of its dense layers on the unpadded tokens."""
        args, model = self.args, self.create_model(layer_count)
        pairs, corpus, rows, row_tokens = self.texts[text_type]
        batch_size = args.cached_batch if is_cached else args.batch
        if self.shape == "Qwen3-0.6B" and text_type == "passages" and not is_cached:
            batch_size = max(batch_size // 4, 2)  # to fit the upstream side's padding into 80 GB
        warm_up_steps, timed_steps = (2 if ON_GPU else 1, 3) if is_cached else (WARM_UP_STEPS, args.steps)
        callbacks = [timer := StepTimer(step_count or warm_up_steps + timed_steps)]
        if self.side.is_ours:
            callbacks.append(ANCERefreshCallback(corpus, proposers=[embed_by_hash], every=10**6, **FIXED_NEGATIVES))
        max_steps = self.side.run_steps * args.batch // max(batch_size, args.batch)
        self.train(model, pairs if self.side.is_ours else rows, callbacks, batch_size, is_cached, max_steps=max_steps)
        parameter_count = sum(parameter.numel() for layer in get_layers(model) for parameter in layer.parameters())
        seconds = float(np.median(np.diff(timer.times)[-timed_steps:]))
        return {"seconds": seconds, "batch": batch_size, "operations": 6 * parameter_count * row_tokens * batch_size}

    def time_mining_and_run(self, text_type):
        """Yield the first mining, and an epoch with its mining: once on an upstream side, with refreshes on ours."""
        pairs, corpus = self.texts["mining", text_type]
        model = self.create_model()
        started = read_clock()
        if self.side.is_ours:
            rows = pairs.map(
                HardNegativeMiner(model, pairs, corpus, **WHOLE_CORPUS, show_progress_bar=False), batched=True
            )
        else:
            miner_model = create_model(self.shape, self.tokenizer, self.args.tokens, DEVICE, self.args.layers)
            options = {"num_negatives": NEGATIVE_COUNT, "output_format": "n-tuple", "verbose": False}
            if self.side.is_tuned and ON_GPU:
                miner_model, options = miner_model.bfloat16(), options | {"batch_size": 512}
            if self.side.uses_flash_attention:
                enable_flash_attention(miner_model)
            started = read_clock()
            rows = mine_hard_negatives(pairs, miner_model, corpus=corpus, **options)
        mining_seconds = read_clock() - started
        yield "mining", {"seconds": mining_seconds}
        if "run" in self.args.parts:
            started = read_clock() - (0 if self.side.is_ours else mining_seconds)
            rows, callbacks = (
                (pairs, [ANCERefreshCallback(corpus, **WHOLE_CORPUS)]) if self.side.is_ours else (rows, [])
            )
            self.train(model, rows, callbacks, self.args.batch, num_train_epochs=1)
            yield "run", {"seconds": read_clock() - started}

    def warm_up(self):
        """Compile on a model with one layer of each type. The full model then reuses the kernels."""
        layer_count = 4 if self.shape == "ModernBERT-base" else 1
        self.time_step(self.args.texts[-1], layer_count=min(layer_count, self.args.layers or 4), step_count=2)

    def measure(self):
        """Yield each measurement's part, text type and result."""
        args = self.args
        for text_type in args.texts if "step" in args.parts else ():
            yield "step", text_type, self.time_step(text_type)
        if self.shape in args.cached_shapes and "cached step" in args.parts:
            yield "cached step", args.texts[-1], self.time_step(args.texts[-1], is_cached=True)
        is_mined = self.shape == args.shapes[0] and self.side in map(SIDES.get, args.mining_sides)
        if is_mined and {"mining", "run"} & set(args.parts):
            for text_type in args.mining_texts:
                yield from ((part, text_type, result) for part, result in self.time_mining_and_run(text_type))
