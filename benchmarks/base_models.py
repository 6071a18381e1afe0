"""Small sparse and multi-vector models made from all-MiniLM-L6-v2, so that every kind starts from the same weights."""

import re
from pathlib import Path

import torch
from common import MODEL
from sentence_transformers import MultiVectorEncoder, SparseEncoder
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.multi_vector_encoder.modules import MultiVectorMask
from transformers import AutoTokenizer, BertForMaskedLM, BertTokenizer

TERMS_PER_TOKEN = 6


def prune_vocabulary(model, tokenizer, texts: list[str]):
    """Cut the vocabulary to what `texts` need. With all 30,000 terms the head would take most of a CPU's time."""
    used = {token for row in tokenizer(texts)["input_ids"] for token in row}
    letters = {token_id for token, token_id in tokenizer.vocab.items() if re.fullmatch(r"(##)?[ -~]", token)}
    selected_ids = sorted({*used, *letters, *tokenizer.all_special_ids})
    vectors = model.get_input_embeddings().weight.data[selected_ids]
    model.resize_token_embeddings(len(selected_ids)).weight.data.copy_(vectors)
    return BertTokenizer(vocab={token: n for n, token in enumerate(tokenizer.convert_ids_to_tokens(selected_ids))})


def build_splade(texts: list[str], directory: Path, tokens: int) -> SparseEncoder:
    """The backbone under a new language-model head, which learns on `texts` to name each token. No label is used."""
    if not directory.exists():
        torch.manual_seed(0)
        model, tokenizer = BertForMaskedLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
        tokenizer = prune_vocabulary(model, tokenizer, texts)
        model.bert.requires_grad_(False)
        optimizer = torch.optim.Adam(model.cls.predictions.transform.parameters(), 3e-3)
        for rows in torch.randint(len(texts), (300, 16)).tolist():
            batch = tokenizer([texts[row] for row in rows], padding=True, truncation=True, max_length=32)
            batch = batch.convert_to_tensors("pt")
            attention_mask = batch["attention_mask"].bool()
            logits = model.cls(model.bert(**batch).last_hidden_state[attention_mask])
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(
                logits, batch["input_ids"][attention_mask], label_smoothing=0.1
            ).backward()
            optimizer.step()
        model.cls.predictions.bias.data -= logits.detach().topk(TERMS_PER_TOKEN).values[:, -1].median()
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
    encoder = SparseEncoder(str(directory))
    encoder.max_seq_length = tokens
    return encoder


def build_colbert(texts: list[str], tokens: int) -> MultiVectorEncoder:
    """The backbone's token vectors, projected on their 128 principal directions over `texts`."""
    backbone = Transformer(MODEL, max_seq_length=tokens)
    with torch.no_grad():
        features = backbone.eval()(backbone.preprocess(texts[:: -(-len(texts) // 256)]))
    vectors = features["token_embeddings"][features["attention_mask"].bool()]
    projection = Dense(384, 128, bias=False, activation_function=None, module_input_name="token_embeddings")
    projection.linear.weight.data = torch.linalg.eigh(vectors.T @ vectors).eigenvectors[:, -128:].T.contiguous()
    modules = [backbone, projection, MultiVectorMask(), Normalize(module_input_name="token_embeddings")]
    return MultiVectorEncoder(modules=modules)
