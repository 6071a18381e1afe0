"""Selection of the fastest `EncoderBackend` that reproduces a model's upstream embeddings."""

from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers.utils.generic import is_flash_attention_requested

from st_hardneg.encoding.backends.attention import ATTENTION_NAME, has_varlen_kernel
from st_hardneg.encoding.backends.base import EncoderBackend, UpstreamBackend
from st_hardneg.encoding.backends.chunks import LengthSortedBackend
from st_hardneg.encoding.backends.equivalence import EquivalenceCheck
from st_hardneg.encoding.backends.flat import FlatBackend
from st_hardneg.encoding.backends.length_groups import CostModel
from st_hardneg.encoding.prompts import get_input_modules
from st_hardneg.upstream.backbones import get_attention_overrides, get_first_position
from st_hardneg.upstream.models import unwrap_compiled

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def select_backend(wrapped_model: nn.Module) -> EncoderBackend:
    """Return the backend for `wrapped_model`, which may be compiled or distributed. This runs the model."""
    model = unwrap_compiled(wrapped_model)
    if isinstance(model, DistributedDataParallel):
        if model.broadcast_buffers or model.static_graph:
            return UpstreamBackend("DDP with broadcast buffers or a static graph needs the same calls in every process")
        model = unwrap_compiled(model.module)
    if not isinstance(model, SentenceTransformer) or isinstance(model, FSDPModule):
        return UpstreamBackend(f"the model is a {type(model).__name__}")
    if any(isinstance(module, _BATCH_NORMS) for module in model.modules()):
        return UpstreamBackend("batch normalization makes an embedding depend on its batch")

    input_modules = get_input_modules(model)
    text_modules = {t: m for t, m in input_modules.items() if isinstance(m, Transformer) and "text" in m.modalities}
    check, modules = EquivalenceCheck(model, text_modules), list(dict.fromkeys(text_modules.values()))
    if not check.accepts_samples(LengthSortedBackend(CostModel(call=0, attention=0))):  # one chunk for each length
        return UpstreamBackend("the model's embeddings depend on their padding")
    layer_count = max((getattr(m.config.get_text_config(), "num_hidden_layers", 6) for m in modules), default=6)
    cost = CostModel.from_device(model.device, model[0].get_embedding_dimension() or 768, layer_count)
    chunks = LengthSortedBackend(cost, [m for m in model.modules() if hasattr(m, "gradient_checkpointing")])
    if len(check.samples) < len(input_modules) or not all(map(_supports_flat_inputs, modules)):
        return chunks
    # A flash attention that the user chose stays, unless it is version 2, which torch's own kernel also is.
    has_kernel = has_varlen_kernel(model.device)
    kept_versions = [3, 4] if has_kernel else None
    backbones = [m.model for m in modules if not is_flash_attention_requested(m.config, version=kept_versions)]
    overrides = get_attention_overrides(backbones, ATTENTION_NAME)
    flat = FlatBackend(modules, overrides, get_first_position(modules[0]), has_kernel, check, chunks)
    return flat if check.accepts_samples(flat) else chunks


def _supports_flat_inputs(module: Transformer) -> bool:
    """Return whether the backbone of `module` uses transformers' attention interface, and the user allows unpadding."""
    return module.unpad_inputs is not False and getattr(module.model, "is_backend_compatible", lambda: False)()
