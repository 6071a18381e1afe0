"""Summarize the JSON lines of `quality.py` as Markdown tables of nDCG@10, one per model and family."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from cases import FAMILIES


def print_table(header, rows):
    print("\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows)) + "\n")


def print_family(title, scores):
    """Print the gains over in-batch training with the same seed. `scores` maps arm, case and seed to a score."""
    baseline = scores["in-batch"]

    def format_gain(arm, cases, digits):
        if not scores[arm].keys() >= set(cases):
            return ""
        gains = [np.mean([score - baseline[case][seed] for seed, score in scores[arm][case].items()]) for case in cases]
        return f"{np.mean(gains):+.{digits}f}".replace("-", "−")

    def format_row(arm):
        seed_count = min(map(len, scores[arm].values()))
        gains = [format_gain(arm, [case], 1) for case in baseline]
        return [arm, str(seed_count), *gains, format_gain(arm, baseline, 2)]

    first_row = ["in-batch", "", *(f"{np.mean(list(by_seed.values())):.1f}" for by_seed in baseline.values()), ""]
    print_table([title, "seeds", *baseline, "mean"], [first_row, *(format_row(a) for a in scores if a != "in-batch")])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--split", default="test")
    args, tables = parser.parse_args(), defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))
    families = {case: family for family, cases in FAMILIES.items() for case in cases}
    for line in (line for file in args.files for line in file.read_text().splitlines() if line.startswith("{")):
        run = json.loads(line)
        scores = tables[f"{run['model']}, {families.get(run['set'], 'other')}"][run["arm"]]
        for split, case in ((args.split, run["set"]), ("seen", f"{run['set']}, seen")):
            if split in run:
                scores[case][run["seed"]] = np.mean(run[split])
    for title, scores in tables.items():
        print_family(title, scores)


if __name__ == "__main__":
    main()
