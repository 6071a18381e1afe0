"""Train a whole model with each arm, and score it. Prints a JSON line per run; `quality_table.py` summarizes them.

The default model is a static one, which a CPU trains in seconds. For a transformer, pass --model and use a GPU.
"""

import json
from functools import cache, partial

import numpy as np
import torch
from arms import create_setup
from cases import FAMILIES, load_base_model, load_case
from common import create_parser, print_result, run_trainer, time_call, to_pairs
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from tokenizers import Tokenizer

from st_hardneg import HardNegativeEvaluator

STATIC_MODEL = "minishlab/potion-base-8M"
ARMS = [
    "in-batch",
    *(f"upstream-{source}{margin}" for source in ("pairs", "corpus") for margin in ("", "-0.05", "-0.2")),
    "gist-pairs",
    "offline",
    "ours",
    "ours-corpus",
    "verdicts",
]
E5_PROMPTS = {"query": "query: ", "document": "passage: "}


def create_model_factory(name: str, tokens: int):
    """Return a function that loads the untrained model `name`, limited to `tokens` tokens."""
    if name != STATIC_MODEL:
        return partial(load_transformer, name, tokens)
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.enable_truncation(tokens)
    weights = load_file(hf_hub_download(name, "model.safetensors"))["embeddings"]

    @cache  # tokenization would otherwise take most of a run's time
    def tokenize(text):
        return np.array(tokenizer.encode(text, add_special_tokens=False).ids, np.int64)

    class CachedStaticEmbedding(StaticEmbedding):
        def preprocess(self, inputs, **kwargs):
            rows = list(map(tokenize, inputs))
            offsets = np.cumsum([0, *map(len, rows[:-1])])
            return {"input_ids": torch.from_numpy(np.concatenate(rows)), "offsets": torch.from_numpy(offsets)}

    return lambda: SentenceTransformer(modules=[CachedStaticEmbedding(tokenizer, weights.clone())])


def load_transformer(name: str, tokens: int) -> SentenceTransformer:
    model = load_base_model(name, tokens)
    model.prompts |= E5_PROMPTS if "e5-" in name else {}  # E5's files do not store them
    return model


def run_arm(arm, new_model, data, seed, args):
    model, is_static = new_model(), args.model == STATIC_MODEL
    setup, mining_seconds = time_call(create_setup, arm, model, new_model, data, args.negatives, seed, args.options)
    prompts = {name: model.prompts["query" if name == "anchor" else "document"] for name in setup.rows.column_names}
    _, training_seconds = run_trainer(
        model,
        setup.rows,
        setup.loss,
        setup.callbacks,
        seed=seed,
        num_train_epochs=args.epochs,
        per_device_train_batch_size=args.batch,
        learning_rate=0.2 if is_static else 5e-5,
        warmup_steps=0.1,
        prompts={name: prompt for name, prompt in prompts.items() if prompt} or None,
        bf16=torch.cuda.is_available() and not is_static,
        use_cpu=not torch.cuda.is_available(),
    )
    result = {"seconds": mining_seconds + training_seconds}
    if setup.callbacks:
        report = setup.callbacks[0].report
        result |= {"suspects": report.suspects_per_query, "doubtful": report.doubtful_per_query}
    for split, rows in ((args.split, getattr(data, args.split)), ("seen", data.seen)):
        if rows:
            scores = HardNegativeEvaluator(to_pairs(rows), data.corpus).per_query(model)["ndcg@10"]
            result[split] = np.round(100 * scores.astype(float), 1).tolist()
    return result


def main():
    parser = create_parser(__doc__, [case for cases in FAMILIES.values() for case in cases])
    parser.add_argument("--model", default=STATIC_MODEL)
    parser.add_argument("--arms", nargs="+", default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--split", default="test", choices=["dev", "test"])
    parser.add_argument("--negatives", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--options", type=json.loads, default={}, help="the miner's or callback's settings, as JSON")
    args = parser.parse_args()
    new_model = create_model_factory(args.model, args.tokens)
    for name in args.sets:
        data = load_case(args.data, name, new_model())
        for seed in args.seeds:
            # CachedGISTEmbedLoss refuses a static model.
            for arm in (arm for arm in args.arms if args.model != STATIC_MODEL or not arm.startswith("gist")):
                label = f"{arm} {json.dumps(args.options)}" if args.options else arm
                result = run_arm(arm, new_model, data, seed, args)
                print_result(model=args.model, set=name, arm=label, seed=seed, **result)


if __name__ == "__main__":
    main()
