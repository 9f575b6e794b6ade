"""The refusals that a recipe's `allow` can override. Each stands where only the user can know that all is well."""

from typing import Literal

Allowance = Literal[
    "averaged_factors",
    "cut_tokens",
    "dropped_training",
    "expert_order",
    "guessed_alpha",
    "guessed_orientation",
    "lost_in_rounding",
    "masters_differ",
    "merged_twice",
    "missing_layers",
    "no_config",
    "non_finite",
    "other_base",
    "other_config",
    "other_rank",
    "other_tokens",
    "partial_adapter",
    "ranks_differ",
    "stale_settings",
    "unknown_lora_variant",
    "unknown_weights",
    "unloadable",
    "unmatched_tensors",
    "unresized_tensors",
    "unused_tensors",
]
