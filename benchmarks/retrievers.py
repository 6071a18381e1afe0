"""Time sparse and multi-vector mining without the model's cost, beside a brute-force search with `model.similarity`.

Give one model type and one size a run, since the memory is the process's peak.
"""

import numpy as np
import torch
from common import MODEL, create_parser, get_peak_gibibytes, print_result, time_call
from sentence_transformers import MultiVectorEncoder, SparseEncoder
from synthetic import make_pairs, make_texts
from torch.nn.functional import normalize

from st_hardneg import HardNegativeMiner

VOCABULARY, EMBEDDING_DIM = 30_522, 128
TERMS, TOKENS = {"q": 32, "d": 150}, {"q": 32, "d": 80}
DOCUMENTS_PER_TOPIC, TOPIC_TERMS = 50, 300
BRUTE_FORCE_QUERIES = 1024


class SyntheticTerms:
    """A text draws its words from its topic's and from a Zipf law. Query n takes half of its words from document n."""

    def __init__(self, documents: int) -> None:
        generator, self.seconds = np.random.default_rng(0), 0.0
        self.topics = generator.integers(VOCABULARY, size=(documents // DOCUMENTS_PER_TOPIC, TOPIC_TERMS))
        self.vectors = normalize(torch.from_numpy(generator.normal(size=(VOCABULARY, EMBEDDING_DIM))).float())

    def sample_terms(self, text: str, count: int) -> np.ndarray:
        index = int(text[1 : text.index(" ")])
        rng = np.random.default_rng([index, text[0] == "q"])
        common = (VOCABULARY ** rng.random(count)).astype(int)
        words = np.where(rng.random(count) < 0.5, common, rng.choice(self.topics[index % len(self.topics)], count))
        if text[0] == "q":
            words[::2] = self.sample_terms(f"d{index} ", TERMS["d"])[:count:2]
        return words

    def encode_sparse(self, batch, **_):
        terms = [np.unique(self.sample_terms(text, TERMS[text[0]])) for text in batch]
        indices = np.stack([np.arange(len(batch)).repeat(list(map(len, terms))), np.concatenate(terms)])
        weights = np.log1p(indices[1], dtype=np.float32) / 8
        return torch.sparse_coo_tensor(indices, weights, (len(batch), VOCABULARY), is_coalesced=True)

    def encode_multi(self, batch, **_):
        return [self.vectors[self.sample_terms(text, TERMS[text[0]])[: TOKENS[text[0]]]] for text in batch]

    def add_timer(self, encode):
        def encode_timed(inputs, **options):
            result, seconds = time_call(encode, inputs, **options)
            self.seconds += seconds
            return result

        return encode_timed


def move_to_device(vectors, device):
    return [vector.to(device) for vector in vectors] if isinstance(vectors, list) else vectors.to(device)


def time_brute_force(model, rows, corpus) -> float:
    """The model's own `similarity`, 256 queries at a time. A sample of the queries is timed, and scaled up to all."""
    queries = rows["anchor"][:: -(-len(rows) // BRUTE_FORCE_QUERIES)]
    documents = move_to_device(model.encode_document(corpus), model.device)

    def search_top(vectors):
        return model.similarity(vectors, documents).topk(31).indices.cpu()

    batches = [
        move_to_device(model.encode_query(queries[start : start + 256]), model.device)
        for start in range(0, len(queries), 256)
    ]
    search_top(batches[0])  # loads the kernels
    seconds = sum(time_call(search_top, batch)[1] for batch in batches)
    return seconds * len(rows) / len(queries)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("model_type", choices=["sparse", "multi"])
    parser.add_argument("job", choices=["ours", "ours-window", "brute-force"])
    parser.add_argument("--queries", type=int, default=2000)
    parser.add_argument("--documents", type=int, default=20_000)
    args = parser.parse_args()

    words, rows = SyntheticTerms(args.documents), make_pairs(args.queries, args.documents)
    model = (SparseEncoder if args.model_type == "sparse" else MultiVectorEncoder)(MODEL)
    model.encode = words.add_timer(getattr(words, f"encode_{args.model_type}"))
    corpus, recall = make_texts("d", np.arange(args.documents)).to_pylist(), 1.0
    if args.job == "brute-force":
        seconds = time_brute_force(model, rows, corpus)
    else:
        window = (0, 30) if args.job == "ours-window" else "auto"
        miner, seconds = time_call(
            HardNegativeMiner, model, rows, corpus, rank_window=window, mine_from="corpus", show_progress_bar=False
        )
        seconds, recall = seconds - words.seconds, miner.report.recall
    print_result(**vars(args), seconds=seconds, gibibytes=get_peak_gibibytes(), recall=recall)


if __name__ == "__main__":
    main()
