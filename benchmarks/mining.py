"""Time whole miners and search engines on synthetic vectors. Each job has a process of its own, for its peak memory.

Times are CPU time. Set OMP_NUM_THREADS=1 to compare them.

ours, stock, stock-faiss  the whole miner, with the model's time subtracted
ours-noisy                the same where most queries have unlabeled positives, so suspects are searched for too
disk                      ours, with the corpus in a memory-mapped Arrow file
disk-tokens               the same, while the real tokenizer's ids for the whole corpus are held too
product                   the bare float32 matrix product
exact, faiss              the search alone, for the top 32, build included
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pyarrow as pa
import synthetic
import torch
from common import MODEL, create_parser, get_peak_gibibytes, print_result
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from sentence_transformers.util import mine_hard_negatives

from st_hardneg import HardNegativeMiner
from st_hardneg.corpus.text_table import TextColumn, TextTable
from st_hardneg.corpus.vector_store import VectorStore
from st_hardneg.encoding.tokenizer import ModelTokenizer
from st_hardneg.retrieval.exact import ExactIndex
from st_hardneg.retrieval.faiss_index import FaissIndex

K = 32


def write_arrow_corpus(count, directory):
    with pa.ipc.new_stream(f"{directory}/corpus.arrow", pa.schema({"text": pa.string()})) as writer:
        for indices in np.array_split(np.arange(count), count // 10_000):
            writer.write(pa.table({"text": synthetic.make_texts("d", indices)}))
    return Dataset.from_file(f"{directory}/corpus.arrow")


def time_miner(job, queries, documents):
    model = synthetic.LookupModel(synthetic.SyntheticCorpus(documents, noisy=job == "ours-noisy"))
    pairs = synthetic.make_pairs(queries, documents)

    def mine_ours(corpus):
        miner = HardNegativeMiner(model, pairs, corpus, mine_from="corpus", show_progress_bar=False)
        pairs.map(miner, batched=True)
        return {"suspects": miner.report.suspects_per_query}

    def mine_upstream(corpus):
        options = {"num_negatives": 4, "output_format": "n-tuple", "use_faiss": job == "stock-faiss", "verbose": False}
        return {"rows": len(mine_hard_negatives(pairs, model, corpus=corpus, **options))}

    with tempfile.TemporaryDirectory() as directory, redirect_stdout(StringIO()):
        corpus = (
            write_arrow_corpus(documents, directory)
            if job.startswith("disk")
            else synthetic.make_texts("d", np.arange(documents)).to_pylist()
        )
        if job == "disk-tokens":  # the lookup model has no use for tokens, so a table of its own holds them
            texts = TextTable([TextColumn("text", corpus)], None)
            texts.pretokenize(np.arange(documents), ModelTokenizer(SentenceTransformer(MODEL)))
        result, seconds = synthetic.time_cpu(mine_upstream if job.startswith("stock") else mine_ours, corpus)
    return {"seconds": seconds - model.seconds, **result}


def time_search(job, queries, documents):
    synthetic_corpus = synthetic.SyntheticCorpus(documents)
    corpus = torch.cat([synthetic_corpus.get_vectors(chunk) for chunk in torch.arange(documents).split(8192)])
    query_vectors = synthetic_corpus.get_vectors(torch.linspace(0, documents - 1, queries).long(), queries=True)
    exact = ExactIndex(VectorStore.from_tensor(corpus))
    if job == "product":
        out = torch.empty(1000, 4000)
        return {
            "seconds": synthetic.time_cpu(
                lambda: [torch.mm(q, d.T, out=out) for d in corpus.split(4000) for q in query_vectors.split(1000)]
            )[1]
        }
    if job != "faiss":
        return {"seconds": synthetic.time_cpu(exact.search, query_vectors, K)[1]}
    index, build = synthetic.time_cpu(FaissIndex, exact.vectors, exact)
    hits, seconds = synthetic.time_cpu(index.search, query_vectors, K)
    rows = np.arange(1, queries, queries // 1000)
    recall = np.mean(
        [np.isin(a, b).mean() for a, b in zip(exact.search(query_vectors[rows], K).ids, hits.ids[rows], strict=True)]
    )
    return {"seconds": build + seconds, "build": build, "recall": float(recall)}


def run_job(job, queries, documents):
    result = (time_search if job in ("product", "exact", "faiss") else time_miner)(job, queries, documents)
    return result | {"peak_gib": get_peak_gibibytes()}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--queries", type=int, default=5000)
    parser.add_argument("--documents", type=int, default=300_000)
    args = parser.parse_args()
    for job in args.jobs:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(run_job, job, args.queries, args.documents).result()
        print_result(job=job, queries=args.queries, documents=args.documents, **result)


if __name__ == "__main__":
    main()
