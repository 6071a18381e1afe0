"""The masks that the loss receives in a real training step."""

from st_hardneg import ANCERefreshCallback, DenoisedMultipleNegativesRankingLoss, HardNegativeDataCollator
from st_hardneg.corpus.keys import hash_texts
from support.training import make_random_model, make_trainer


def collect_batch_masks(source, pairs, output_directory, **options):
    """Train on `pairs` as one batch with `source`, "callback" or "collator". Return each anchor's masked documents."""
    texts = [*pairs["anchor"], *pairs["positive"]]
    model, by_key, batches = make_random_model(texts), dict(zip(hash_texts(texts), texts, strict=True)), []
    loss = DenoisedMultipleNegativesRankingLoss(model)
    loss.register_forward_pre_hook(lambda _, arguments: batches.append(arguments[0][0]["hardneg_metadata"]))
    if source == "callback":
        setup = {"callbacks": [ANCERefreshCallback(num_negatives=1, rank_window=(0, 4), **options)]}
    else:
        setup = {"collator": HardNegativeDataCollator(model, pairs, **options)}
    arguments = {"max_steps": 1, "per_device_train_batch_size": len(pairs)}
    make_trainer(model, pairs, output_directory, loss, **setup, **arguments).train()
    keys, is_masked = batches[-1].keys.text_keys, batches[-1].masks.get_document_masks(slice(0, len(pairs))).is_masked
    return {
        by_key[anchor]: {by_key[key] for key in keys[1:].ravel()[row]}
        for anchor, row in zip(keys[0], is_masked, strict=True)
    }
