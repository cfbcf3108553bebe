"""The sensitivity of each block: it is removed without a refit, and only the shift of the mean is compensated."""

import numpy as np

from planc.base.arrays import Array
from planc.base.cache import Cache
from planc.base.progress import progress
from planc.calibration.tensors import observe
from planc.data.dataset import Dataset
from planc.graph.edit import Editor
from planc.graph.layers import find_layers
from planc.graph.model import Graph
from planc.graph.parameters import from_end, output_bias
from planc.graph.trace import Traced
from planc.graph.weights import along
from planc.measure.prices import work_by_layer
from planc.passes.depth import remove_blocks
from planc.passes.depth.blocks import Block, find_blocks
from planc.techniques.option import MIN_LAYER_WORK, Probe

SAMPLE_COUNT = 16


def find_large_blocks(model: Traced, cost: str) -> list[Block]:
    """Return the blocks that are worth a probe when `cost` is to be reduced."""
    work = work_by_layer(model)
    least_work = 0 if cost == "params" else MIN_LAYER_WORK * sum(work.values())
    return [each for each in find_blocks(model).values() if sum(work.get(node, 0) for node in each.nodes) >= least_work]


def measure_block_losses(
    model: Traced, blocks: list[Block], dataset: Dataset, probe: Probe, cache: Cache
) -> dict[Block, float]:
    """Return the proxy loss of each block that the model runs without."""
    starts = {block: min(node.index for node in block.nodes) for block in blocks}
    means = cache.get_or_compute(
        ("means", [block.name for block in blocks]), lambda: _compute_means(model, blocks, dataset)
    )
    losses = {
        block: probe(block.name, _ablate_block(model, block, means), starts[block])
        for block in progress(sorted(blocks, key=starts.__getitem__), "probing depth")
    }
    return {block: loss for block, loss in losses.items() if np.isfinite(loss)}


def _compute_means(model: Traced, blocks: list[Block], dataset: Dataset) -> dict[str, Array]:
    """Return the per-channel mean of each block's input and output, by tensor name."""
    axes = {name: _get_channel_axis(model, block) for block in blocks for name in (block.source, _get_output(block))}
    return {name: each.means.mean(axis=0) for name, each in observe(model, axes, dataset, SAMPLE_COUNT).items()}


def _ablate_block(model: Traced, block: Block, means: dict[str, Array]) -> Graph:
    smaller, output = remove_blocks(model, [block]), _get_output(block)
    mean = means.get(block.source)
    if mean is None:
        return smaller.graph
    if block.reader:
        reader = next(layer for layer in find_layers(smaller) if layer.node.output == output)
        filters = reader.to_filters(smaller.floats(reader.weight, np.float32))[0].sum(axis=2)
        mean = filters @ mean * reader.node.get("alpha", 1.0) + output_bias(smaller, reader)
    shift = along(means[output] - mean, 0, -_get_channel_axis(model, block)).astype(model.dtype(output))
    editor = Editor(smaller.graph)
    editor.append(smaller.graph.producer[output], "Add", editor.constant(shift, f"{output}_mean"))
    return editor.finish()


def _get_output(block: Block) -> str:
    return block.reader.node.output if block.reader else block.result


def _get_channel_axis(model: Traced, block: Block) -> int:
    last = block.layers[-1]
    has_same_shape = model[last.node.output] == model[block.result]
    return from_end(model, last.node.output, last.output_axis) if has_same_shape else -1
