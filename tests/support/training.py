"""A small trainer, lookup-table models, and recorders of what reaches the loss."""

import numpy as np
import sentence_transformers
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
from sentence_transformers.base.modules import InputModule

from st_hardneg import DenoisedMultipleNegativesRankingLoss


def make_trainer(model, data, output_directory, loss=None, callbacks=(), collator=None, eval_dataset=None, **arguments):
    defaults = {
        "per_device_train_batch_size": 16,
        "num_train_epochs": 1,
        "learning_rate": 5e-4,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    model.model_card_data.generate_widget_examples = False
    model_types = ("SparseEncoder", "MultiVectorEncoder", "CrossEncoder")
    model_type = type(model).__name__ if type(model).__name__ in model_types else "SentenceTransformer"
    trainer = getattr(sentence_transformers, f"{model_type}Trainer")(
        model,
        getattr(sentence_transformers, f"{model_type}TrainingArguments")(str(output_directory), **defaults | arguments),
        train_dataset=data,
        eval_dataset=eval_dataset,
        loss=loss or DenoisedMultipleNegativesRankingLoss(model),
        data_collator=collator,
    )
    for callback in callbacks:
        trainer.add_callback(callback)
    return trainer


def record_batches(trainer):
    """Return a list that receives each training batch of `trainer` as rows of decoded texts."""
    batches, decode = [], trainer.model.tokenizer.batch_decode

    def record_batch(_, arguments):
        if trainer.model.training:
            columns = [decode(features["input_ids"], skip_special_tokens=True) for features in arguments[0]]
            batches.append(list(zip(*columns, strict=True)))

    for loss in trainer.loss.values() if isinstance(trainer.loss, dict) else [trainer.loss]:
        loss.register_forward_pre_hook(record_batch)
    return batches


def get_logged_values(trainer, name):
    return [(log["step"], log[f"hardneg/{name}"]) for log in trainer.state.log_history if f"hardneg/{name}" in log]


def preprocess_columns(model, *columns):
    return [dict(model.preprocess(list(column))) for column in columns]


def collect_features(batch):
    return SentenceTransformerTrainer.collect_features(None, batch)[0]


def compute_loss_and_gradient(model, loss, features):
    model.zero_grad()
    value = loss([dict(column) for column in features], None)
    value.backward()
    return value.detach(), torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_same_loss_and_gradient(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=tolerance)
    assert expected[1].norm() > 0
    assert (actual[1] - expected[1]).norm() <= 10 * tolerance * expected[1].norm()


class LookupModule(InputModule):
    """An embedding table keyed by text, so that a test defines the vector space."""

    def __init__(self, vectors):
        super().__init__()
        self.ids = {text: index for index, text in enumerate(vectors)}
        self.table = torch.nn.Parameter(torch.as_tensor(np.stack(list(vectors.values()))).clone())
        self.encoded = 0

    def preprocess(self, inputs, **kwargs):
        return {"input_ids": torch.tensor([[self.ids.get(text, 0)] for text in inputs])}

    def forward(self, features, **kwargs):
        self.encoded += len(features["input_ids"])
        return {**features, "sentence_embedding": self.table[features["input_ids"][:, 0]]}

    def get_embedding_dimension(self):
        return self.table.shape[1]

    def save(self, *args, **kwargs):
        raise NotImplementedError


def make_lookup_model(vectors):
    return SentenceTransformer(modules=[LookupModule(vectors)], device="cpu")


def make_random_model(texts, seed=0, width=8, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return make_lookup_model({text: rng.normal(size=width).astype(dtype) for text in texts})
