"""One file for each family of operators. Importing it registers its rules."""

from planc.coupling.rules import (
    attention,
    control,
    convolution,
    deployed,
    elementwise,
    fused_attention,
    indexing,
    matrix,
    normalization,
    recurrence,
    reduction,
    reshaping,
    sizes,
    spatial,
)

__all__ = [
    "attention",
    "control",
    "convolution",
    "deployed",
    "elementwise",
    "fused_attention",
    "indexing",
    "matrix",
    "normalization",
    "recurrence",
    "reduction",
    "reshaping",
    "sizes",
    "spatial",
]
