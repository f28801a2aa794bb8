"""DiT, which takes class labels and no text."""

from typing import Any

from ddpm_prep_server.models.families.family import VAE, Family, sides
from ddpm_prep_server.models.fit import Condition, Fit


def _fit(transformer: Any) -> Fit:
    config, patch = transformer.config, transformer.config.patch_size
    # The table ends with the label that stands for no class.
    table = transformer.transformer_blocks[0].norm1.emb.class_embedder.embedding_table
    conditions = {"class_labels": Condition(row_shape=(), classes=table.num_embeddings)}
    size = sides(config.sample_size)
    return Fit(config.in_channels, size, patch, conditions, square=True, small_side=patch)


DIT = Family(
    "dit",
    "DiTTransformer2DModel",
    _fit,
    look_ahead_area=64 * 32 * 32,
    pipeline="DiTPipeline",
    parts=VAE,
)
