"""Our time beside the upstream library's, at its defaults and at its best, on this machine's device.

It makes its own texts and random weights. All sides get the same model, texts and number of negatives.
Each side of each shape has its own process. On a GPU they all compile first, and are then timed one at a time.
On a CPU, each uses one thread and its CPU time is measured.
"""

import os

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that this process can fork after asking for a GPU

import gc
import itertools
import json
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import torch
from common import MODEL, create_parser
from speed_measurements import DEVICE, FIXED_NEGATIVES, ON_GPU, SIDES, Benchmark, read_clock
from speed_models import (
    CONFIGS,
    MEDIAN_WORD_COUNTS,
    embed_by_hash,
    generate_texts,
)
from transformers import AutoTokenizer

from st_hardneg import (
    HardNegativeMiner,
)

PARTS = ["step", "cached step", "mining", "run"]


def release_memory():
    gc.collect()
    if ON_GPU:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def run_worker(connection, shape, side_names, tokenizer, texts, args):
    """Warm up, wait for the parent's signal, and send it each result."""
    benchmarks = {name: Benchmark(shape, SIDES[name], tokenizer, texts, args) for name in side_names}
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        started, (name, benchmark) = time.perf_counter(), list(benchmarks.items())[-1]
        try:
            torch.backends.cuda.enable_cudnn_sdp(benchmark.side.is_ours)
            benchmark.warm_up() if ON_GPU else None
        except Exception:
            print(f"{shape}, {name}: {traceback.format_exc()}", file=sys.__stderr__)
        release_memory()
        connection.send({"shape": shape, "side": name, "part": "warm-up", "seconds": time.perf_counter() - started})
        connection.recv()
        for name, benchmark in benchmarks.items():
            torch.backends.cuda.enable_cudnn_sdp(benchmark.side.is_ours or not benchmark.side.is_tuned)
            try:
                for part, text_type, result in benchmark.measure():
                    memory = torch.cuda.max_memory_reserved() / 2**30 if ON_GPU else None
                    connection.send(
                        {"shape": shape, "side": name, "part": part, "texts": text_type, "GiB": memory} | result
                    )
                    release_memory()
            except Exception:
                print(f"{shape}, {name}: {traceback.format_exc()}", file=sys.__stderr__)
            release_memory()
    connection.send(None)


def prepare_step_texts(tokenizer, text_type, args):
    """Return the pairs, the corpus, the rows with their negatives, and a row's mean token count."""
    pairs, corpus = generate_texts(tokenizer, text_type, args.queries, args.documents)
    miner = HardNegativeMiner(embed_by_hash, pairs, corpus, show_progress_bar=False, **FIXED_NEGATIVES)
    rows = pairs.map(miner, batched=True)
    sample = [text for column in rows[:1000].values() for text in column]
    token_count = sum(map(len, tokenizer(sample, truncation=True, max_length=args.tokens)["input_ids"]))
    return pairs, corpus, rows, token_count / min(len(rows), 1000)


def measure_matrix_rate():
    """Return the device's name, and its operations a second in a large matrix product at the training's precision."""
    size, dtype = (8192, torch.bfloat16) if ON_GPU else (1024, torch.float32)
    matrix, seconds = torch.randn(size, size, dtype=dtype, device=DEVICE), []
    for _ in range(20):
        started = read_clock()
        matrix @ matrix
        seconds.append(read_clock() - started)
    name = torch.cuda.get_device_name() if ON_GPU else "One CPU thread"
    return name, 2 * size**3 / float(np.median(seconds))


def print_summary(results, matrix_rate):
    """Print one row for each measurement of ours, beside the upstream defaults and the fastest upstream side."""
    print(f"\n{'':62}{'defaults':>10}{'best':>10}{'ours':>10}{'ratio':>7}{'GiB':>12}{'of peak':>9}  the best is")
    for ours in (result for result in results if SIDES[result["side"]].is_ours and "texts" in result):
        keys = "shape", "part", "texts"
        upstream = [r for r in results if not SIDES[r["side"]].is_ours and all(r.get(key) == ours[key] for key in keys)]
        if not upstream:
            continue
        best = min(upstream, key=lambda result: result["seconds"])
        default = next((f"{r['seconds']:9.3f}s" for r in upstream if r["side"] == "upstream"), "")
        memory = f"{best['GiB']:.1f} → {ours['GiB']:.1f}" if ours["GiB"] else ""
        fraction = f"{ours['operations'] / ours['seconds'] / matrix_rate:.0%}" if "operations" in ours else ""
        print(
            f"{', '.join(ours[key] for key in (*keys, 'side')):62}{default:>10}{best['seconds']:9.3f}s"
            f"{ours['seconds']:9.3f}s{best['seconds'] / ours['seconds']:6.1f}×{memory:>12}{fraction:>9}  {best['side']}"
        )


def parse_arguments():
    options = create_parser(__doc__)
    shapes, sides, texts = list(CONFIGS), list(SIDES), list(MEDIAN_WORD_COUNTS)
    mining_sides = ["upstream", "upstream tuned", "upstream flash", "ours"]
    options.add_argument("--shapes", nargs="+", choices=shapes, default=shapes if ON_GPU else shapes[:1])
    options.add_argument("--sides", nargs="+", choices=sides, default=sides if ON_GPU else ["upstream", "ours"])
    options.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="run includes mining")
    options.add_argument("--texts", nargs="+", choices=texts, default=texts)
    options.add_argument("--mining-texts", nargs="+", choices=texts, default=texts[-1:] if ON_GPU else texts)
    options.add_argument("--cached-shapes", nargs="+", choices=shapes, default=shapes[:2])
    options.add_argument("--mining-sides", nargs="+", choices=sides, default=mining_sides, help="on the first shape")
    options.add_argument("--tokenizer", default=MODEL)
    options.add_argument("--layers", type=int, help="the layer count of every shape")
    options.add_argument("--tokens", type=int, default=256, help="the length limit of a text")
    options.add_argument("--token-budget", type=int, default=32768, help="of the cached losses, except at the defaults")
    options.add_argument("--output", type=Path, help="a file for all results, as JSON lines")
    for name, on_gpu, on_cpu in [
        ("queries", 6_144, 160),
        ("documents", 20_000, 640),
        ("mining-queries", 20_000, 64),
        ("mining-documents", 200_000, 256),
        ("batch", 64, 8),
        ("cached-batch", 1024, 8),
        ("steps", 20, 5),
        ("workers", 4, 0),
    ]:
        options.add_argument(f"--{name}", type=int, default=on_gpu if ON_GPU else on_cpu)
    return options.parse_args()


def main():
    args = parse_arguments()
    if not ON_GPU:
        os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
        torch.set_num_threads(1)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with ProcessPoolExecutor(4) as pool:  # this process must start neither CUDA nor a thread pool before it forks
        futures = {name: pool.submit(prepare_step_texts, tokenizer, name, args) for name in MEDIAN_WORD_COUNTS}
        for name in args.mining_texts if {"mining", "run"} & set(args.parts) else ():
            sizes = args.mining_queries, args.mining_documents
            futures["mining", name] = pool.submit(generate_texts, tokenizer, name, *sizes)
        device_name, matrix_rate = pool.submit(measure_matrix_rate).result()
        texts = {name: future.result() for name, future in futures.items()}
    print(f"{device_name}: {matrix_rate / 1e12:.3g} TFLOP/s in a matrix product", flush=True)

    own_process = [name for name in args.sides if SIDES[name].is_compiled or name == "ours"]
    groups = filter(None, [[name for name in args.sides if name not in own_process], *([n] for n in own_process)])
    workers = []
    for shape, side_names in itertools.product(args.shapes, groups):
        connection, child_connection = multiprocessing.Pipe()
        process = multiprocessing.Process(
            target=run_worker, args=(child_connection, shape, side_names, tokenizer, texts, args)
        )
        process.start()
        child_connection.close()
        workers.append((process, connection))

    results = []

    def record_result(result):
        results.append(result)
        print(json.dumps({k: round(v, 4) if isinstance(v, float) else v for k, v in result.items()}), flush=True)
        if args.output:
            args.output.write_text("".join(f"{json.dumps(result)}\n" for result in results))

    for _, connection in workers:
        record_result(connection.recv())
    for _, connection in workers:
        connection.send("start")
        for result in iter(connection.recv, None):
            record_result(result)
    for process, _ in workers:
        process.join()
    print_summary(results, matrix_rate)


if __name__ == "__main__":
    main()
