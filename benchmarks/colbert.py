"""Time mining with ColBERTv2's vectors of real texts, beside a brute-force search by sentence-transformers.

The sets are pooled into one job. The vectors are made once and kept in --cache, and their cost is not counted.
Give one job a run, since the memory is the process's peak. It includes all the vectors.
"""

from pathlib import Path

import numpy as np
import torch
from common import create_parser, get_peak_gibibytes, load_dataset, print_result, time_call, to_pairs
from retrievers import time_brute_force
from sentence_transformers import MultiVectorEncoder

from st_hardneg import HardNegativeMiner

COLBERT, DOCUMENT_TOKENS = "colbert-ir/colbertv2.0", 72
TOP, CHECKED_QUERIES = 30, 300
JOBS = {"ours": {"mine_from": "corpus"}, "ours-window": {"rank_window": (0, TOP)}}


def load_cached_model(queries: list[str], corpus: list[str], cache: Path) -> MultiVectorEncoder:
    model, cached = MultiVectorEncoder(COLBERT, device="cpu"), torch.load(cache) if cache.exists() else {}
    model[0].document_length, encode, count = DOCUMENT_TOKENS, model.encode, len(cached)

    def encode_cached(inputs, task, **options):
        if new := [text for text in inputs if (task, text) not in cached]:
            vectors = encode(new, task=task, **options)
            cached.update({(task, text): vector.clone() for text, vector in zip(new, vectors, strict=True)})
        return [cached[task, text] for text in inputs]

    model.encode = encode_cached
    model.encode_query(queries)
    model.encode_document(corpus)
    if len(cached) > count:
        cache.parent.mkdir(parents=True, exist_ok=True)
        torch.save(cached, cache)
    return model


def measure_recall(model, rows, corpus) -> float:
    """How many of a query's top negatives by a full search are those by the default one."""
    options = {"rank_window": (0, TOP), "num_negatives": TOP, "veto_overlap": False, "show_progress_bar": False}
    sample = rows.select(np.linspace(0, len(rows) - 1, CHECKED_QUERIES, dtype=int))
    miners = (
        HardNegativeMiner(model, rows, corpus, **options),
        HardNegativeMiner(model, sample, corpus, engine="exact", **options),
    )
    actual, expected = (zip(*map(miner(sample[:]).get, miner.negative_columns), strict=True) for miner in miners)
    return float(np.mean([len({*a} & {*b}) / TOP for a, b in zip(actual, expected, strict=True)]))


def main():
    parser = create_parser(__doc__, ["medquad", "banking77", "clinc150"])
    parser.add_argument("--job", choices=[*JOBS, "brute-force", "recall"], default="ours")
    parser.add_argument("--cache", type=Path, default=Path("build/colbert-vectors.pt"))
    args = parser.parse_args()
    sets = [load_dataset(args.data, name) for name in args.sets]
    rows, corpus = to_pairs([row for data in sets for row in data.train]), [t for data in sets for t in data.corpus]
    model = load_cached_model(rows["anchor"][:], corpus, args.cache)

    if args.job == "recall":
        result = {"recall": measure_recall(model, rows, corpus)}
    elif args.job == "brute-force":
        result = {"seconds": time_brute_force(model, rows, corpus)}
    else:
        miner, seconds = time_call(HardNegativeMiner, model, rows, corpus, show_progress_bar=False, **JOBS[args.job])
        result = {"seconds": seconds, "estimated_recall": miner.report.recall}
    print_result(job=args.job, queries=len(rows), documents=len(corpus), gibibytes=get_peak_gibibytes(), **result)


if __name__ == "__main__":
    main()
