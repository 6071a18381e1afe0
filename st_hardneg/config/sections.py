"""The sections that only recipes and the command line have: the model, upstream's loss options and training."""

from typing import Annotated, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from st_hardneg.config.settings import Count, Index, LossSettings, Positive, Settings, Weight, wrap_in_list

T = TypeVar("T")
OneOrMore = Annotated[tuple[T, ...], BeforeValidator(wrap_in_list), Field(min_length=1)]
Direction = Literal["query_to_doc", "query_to_query", "doc_to_query", "doc_to_doc"]
HardnessMode = Literal["in_batch_negatives", "hard_negatives", "all_negatives"]
SchedulerType = Literal["linear", "cosine", "constant", "constant_with_warmup"]


class LoadSettings(Settings):
    """Options for loading a model. A recipe can set neither the model's name nor `trust_remote_code`."""

    max_seq_length: Count | None = Field(None, description="Truncate texts to this many tokens. Default: the model's.")
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None, description="Data type of the weights. Default: as saved, but float32 for trainable weights."
    )


class ModelSettings(LoadSettings):
    """Options for loading a model and selecting its trainable weights."""

    lora_rank: Count | None = Field(None, le=1024, description="Freeze the model; train LoRA adapters of this rank.")
    lora_alpha: Positive | None = Field(None, description="LoRA's scale is this over the rank. Default: 2 × the rank.")
    lora_modules: OneOrMore[str] | None = Field(None, description="Layers to adapt. Default: all linear layers.")

    @model_validator(mode="after")
    def _check_lora_rank(self) -> Self:
        if self.lora_rank is None and (self.lora_alpha or self.lora_modules):
            raise ValueError("lora_alpha and lora_modules require lora_rank. Set lora_rank to enable LoRA.")
        return self


class RecipeLossSettings(LossSettings):
    """The denoised loss's settings, and the serializable arguments of upstream's loss."""

    scale: Positive = Field(20.0, description="Multiplier of the similarities: the inverse temperature.")
    directions: OneOrMore[Direction] = Field(("query_to_doc",), description="Which similarities enter the softmax.")
    partition_mode: Literal["joint", "per_direction"] = Field("joint", description="One softmax, or one per direction.")
    hardness_mode: HardnessMode | None = Field(None, description="Which negatives upstream weights by hardness.")
    hardness_strength: Weight = Field(0.0, description="Strength of the hardness weighting.")
    gather_across_devices: bool = Field(False, description="Use the other devices' documents as negatives.")
    mini_batch_size: Count | None = Field(None, description="Use the cached loss, with this many texts per pass.")
    matryoshka_dims: OneOrMore[Count] | None = Field(None, description="Train embeddings truncated to each dimension.")


class TrainingSettings(Settings):
    """The training arguments that a recipe may set. None of them names a path or accesses the network."""

    num_train_epochs: Positive = Field(1.0, description="Number of epochs.")
    max_steps: Count | None = Field(None, description="Number of training steps; overrides the number of epochs.")
    per_device_train_batch_size: Count = Field(64, description="Rows per batch on each device.")
    gradient_accumulation_steps: Count = Field(1, description="Batches per optimizer step.")
    learning_rate: Positive = Field(2e-5, description="Peak learning rate.")
    warmup_steps: Weight = Field(0.1, description="Number of warmup steps; below 1, a fraction of all steps.")
    lr_scheduler_type: SchedulerType = Field("linear", description="Learning rate schedule.")
    weight_decay: Weight = Field(0.0, description="AdamW's weight decay.")
    max_grad_norm: Weight = Field(1.0, description="Clip the gradient to this norm.")
    batch_sampler: Literal["batch_sampler", "no_duplicates"] = Field("batch_sampler", description="Batch sampler type.")
    bf16: bool = Field(False, description="Train in bfloat16 mixed precision.")
    fp16: bool = Field(False, description="Train in float16 mixed precision.")
    gradient_checkpointing: bool = Field(False, description="Save memory by recomputing activations.")
    seed: Index = Field(42, lt=2**32, description="Random seed of the batch order and of dropout.")
