"""Operators that are made for deployment, from a model that planc could have pruned."""

from planc.coupling.site import RefusalError, Site, rule
from planc.graph.operators import quantized_operators


@rule(*quantized_operators())
def quantized(site: Site) -> None:
    """Counted, and kept whole: prune the float model, and quantize it afterwards."""
    raise RefusalError("is quantized, and only its float form can be pruned")


@rule("com.microsoft.nchwc.Conv")
def blocked(site: Site) -> None:
    """Counted, and kept whole: prune the model as it was before ONNX Runtime's layout optimizations."""
    raise RefusalError("is laid out for one processor, and only a model saved below ORT_ENABLE_ALL can be pruned")
