"""Fine-tune a sparse model, a multi-vector model, a reranker and a distilled student, on each miner's negatives.

The upstream miner takes only dense models, so it mines with all-MiniLM-L6-v2, or with the student.
"""

import tempfile
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import sentence_transformers as st
import torch
import transformers
from arms import mine_with_upstream
from base_models import build_colbert, build_splade
from cases import load_base_model
from common import MODEL, create_parser, group_by_query, load_dataset, print_result, time_call, to_pairs
from datasets import Dataset
from sentence_transformers.cross_encoder import losses as reranking
from sentence_transformers.multi_vector_encoder.losses import MultiVectorMultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.losses import MarginMSELoss
from sentence_transformers.sparse_encoder.losses import SparseMultipleNegativesRankingLoss, SpladeLoss
from sentence_transformers.util import mine_hard_negatives, pairwise_cos_sim

import st_hardneg
from st_hardneg import ANCERefreshCallback, HardNegativeEvaluator, to_layout

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RERANKED_QUERIES, RERANKED_DEPTH = 500, 30
NEGATIVES = 3


def train_model(model, rows, loss, callbacks, args, learning_rate):
    model_type = type(model).__name__
    model.model_card_data.generate_widget_examples = False
    with tempfile.TemporaryDirectory() as directory:
        arguments = getattr(st, f"{model_type}TrainingArguments")(
            directory,
            num_train_epochs=args.epochs,
            per_device_train_batch_size=32 * len(rows) // args.pairs if model_type == "CrossEncoder" else 32,
            learning_rate=learning_rate,
            warmup_steps=0.1,
            bf16=args.bf16,
            seed=args.seed,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = getattr(st, f"{model_type}Trainer")(model, arguments, rows, loss=loss, callbacks=callbacks)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def parse_margin(arm):
    return float(arm[6:]) if arm[6:] else None


def prepare_arm(arm, data, args, **settings):
    """`arm` is in-batch, stock, stock-MARGIN or ours."""
    if arm.startswith("stock"):
        return mine_with_upstream(load_base_model(tokens=args.tokens), data, NEGATIVES, parse_margin(arm)), []
    return data.pairs(), [ANCERefreshCallback(data.corpus, num_negatives=NEGATIVES, **settings)] * (arm == "ours")


def evaluate_retrieval(model, data):
    return HardNegativeEvaluator(to_pairs(data.test), data.corpus).per_query(model)["ndcg@10"]


def run_sparse(arm, data, args):
    """Its head starts untrained, so every arm goes on from one epoch of in-batch training."""
    texts, warmup_directory = [*data.corpus, *dict(data.train)], args.cache / f"splade-{args.set}-warmed"

    def create_splade_loss(inner):
        return SpladeLoss(model, inner(model), document_regularizer_weight=3e-5, query_regularizer_weight=5e-5)

    if not warmup_directory.exists():
        model = build_splade(texts, args.cache / f"splade-{args.set}", args.tokens)
        train_model(model, data.pairs(), create_splade_loss(SparseMultipleNegativesRankingLoss), [], args, 1e-4)
        model.save_pretrained(str(warmup_directory))
    model = st.SparseEncoder(str(warmup_directory))
    if arm != "untrained":
        inner = st_hardneg.SparseDenoisedMultipleNegativesRankingLoss if arm == "ours" else None
        rows, callbacks = prepare_arm(arm, data, args)
        train_model(model, rows, create_splade_loss(inner or SparseMultipleNegativesRankingLoss), callbacks, args, 5e-5)
    return evaluate_retrieval(model, data)


def run_multi_vector(arm, data, args):
    model = build_colbert(data.corpus, args.tokens)
    if arm != "untrained":
        denoised_loss = st_hardneg.MultiVectorDenoisedMultipleNegativesRankingLoss
        loss = (denoised_loss if arm == "ours" else MultiVectorMultipleNegativesRankingLoss)(model)
        rows, callbacks = prepare_arm(arm, data, args)
        train_model(model, rows, loss, callbacks, args, 5e-5)
    return evaluate_retrieval(model, data)


def run_reranker(arm, data, args):
    """Binary cross-entropy on labeled pairs. It is scored on reranking the dense model's top 30."""
    model = st.CrossEncoder(RERANKER, max_length=2 * args.tokens)
    if arm != "untrained":
        rows, callbacks = prepare_arm(arm, data, args, proposers=load_base_model(tokens=args.tokens))
        rows = rows if callbacks else to_layout(rows, "labeled-pair")
        train_model(model, rows, reranking.BinaryCrossEntropyLoss(model), callbacks, args, 5e-5)

    relevant, dense = group_by_query(data.test), st.SentenceTransformer(MODEL)
    queries = list(relevant)[:: -(-len(relevant) // RERANKED_QUERIES)]
    top = dense.similarity(dense.encode(queries), dense.encode(data.corpus)).topk(RERANKED_DEPTH).indices
    pairs = [(query, data.corpus[n]) for query, row in zip(queries, top.tolist(), strict=True) for n in row]
    scores = model.predict(pairs, batch_size=128, activation_fn=torch.nn.Identity()).reshape(top.shape)
    is_relevant = np.reshape([document in relevant[query] for query, document in pairs], top.shape)
    discounts = 1 / np.log2(np.arange(2, 12))
    ideal = [discounts[: len(relevant[query])].sum() for query in queries]
    return np.take_along_axis(is_relevant, np.argsort(-scores, 1)[:, :10], 1) @ discounts / ideal


def run_student(arm, data, args):
    """The first layer of the dense model learns the reranker's margins."""
    model = load_base_model(tokens=args.tokens, num_hidden_layers=1)
    teacher = st.CrossEncoder(RERANKER, max_length=2 * args.tokens)
    loss = MarginMSELoss(model, similarity_fct=lambda a, b: 20 * pairwise_cos_sim(a, b))
    if arm == "ours":
        train_model(model, data.pairs(), loss, prepare_arm(arm, data, args, teacher=teacher)[1], args, 1e-4)
    elif arm != "untrained":
        rows = score_with_upstream(model, teacher, data, parse_margin(arm))
        train_model(model, rows, loss, [], args, 1e-4)
    return evaluate_retrieval(model, data)


def score_with_upstream(model, teacher, data, margin) -> Dataset:
    if margin is not None:  # the margin then applies to the student's scores, as in the other arms
        rows = mine_with_upstream(model, data, NEGATIVES, margin)
        scores = [teacher.predict(list(zip(rows["anchor"], rows[name], strict=True))) for name in rows.column_names[1:]]
        return rows.add_column("scores", np.stack(scores, 1).tolist())
    options = {"num_negatives": NEGATIVES, "output_format": "n-tuple", "output_scores": True, "verbose": False}
    with redirect_stdout(StringIO()):
        return mine_hard_negatives(data.pairs(), model, corpus=data.corpus, cross_encoder=teacher, **options)


MODEL_TYPES = {"sparse": run_sparse, "multi-vector": run_multi_vector, "reranker": run_reranker, "student": run_student}


def main():
    parser = create_parser(__doc__, ["banking77"])
    parser.add_argument("--model-types", nargs="+", default=list(MODEL_TYPES), choices=MODEL_TYPES)
    parser.add_argument("--arms", nargs="+", default=["untrained", "stock", "stock-0.2", "ours"])
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--cache", type=Path, default=Path("build/models"))
    args = parser.parse_args()
    for name in args.sets:
        data = load_dataset(args.data, name)
        args.set, args.pairs = name, len(data.train)
        for model_type in args.model_types:
            for arm in args.arms:
                scores, seconds = time_call(MODEL_TYPES[model_type], arm, data, args)
                per_query = np.round(100 * scores, 1).tolist()
                print_result(
                    set=args.set,
                    model_type=model_type,
                    arm=arm,
                    ndcg=100 * float(scores.mean()),
                    seconds=seconds,
                    per_query=per_query,
                )


if __name__ == "__main__":
    main()
