"""Options that lower the resolution or merge tokens."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from planc.base.failures import call_or_log
from planc.base.progress import progress
from planc.data.dataset import Dataset
from planc.graph.trace import Traced
from planc.measure.counts import count
from planc.passes import tokens
from planc.passes.context import Section
from planc.passes.positions.options import options as list_resamplings
from planc.passes.positions.options import shrunk
from planc.passes.positions.samples import trace_smallest_sample
from planc.techniques.option import MIN_SAVING, Option, ProbeFactory

PROBES_PER_SERIES = 3
DOMINANCE_FACTOR = 1.1
"""A series ends where an earlier one saved as much for this many times less proxy loss."""


def iterate_position_options(
    model: Traced,
    dataset: Dataset | None,
    create_probe: ProbeFactory,
    predict_latency: Callable[[Traced], float],
    get_max_loss: Callable[[], float],
) -> Iterator[Option]:
    """Probe each series of cuts from mild to deep, until it is dominated or past `get_max_loss()`."""
    graph, smallest, options = model.graph, trace_smallest_sample(model, dataset), [Option()]
    series: list[Iterable[tuple[Section, Traced | None]]] = [
        (({"positions": [cut]}, call_or_log("a resolution", partial(shrunk, model, cut))) for cut in cuts)
        for cuts in list_resamplings(model, smallest)
    ]
    merge_tokens = partial(tokens.with_fewer_tokens, model)
    series.append(
        (section, call_or_log("a token schedule", partial(merge_tokens, section["tokens"])))
        for section in tokens.options(model, smallest)
    )
    probe, total_flops = create_probe(PROBES_PER_SERIES * len(series)), max(count(model).totals.flops, 1)
    for cuts in progress(series, "probing positions"):
        earlier = list(options)
        for section, smaller in cuts:
            if smaller is None or (flops := count(smaller).totals.flops / total_flops) >= 1:
                break
            if flops > 1 - MIN_SAVING:
                continue
            source = graph.producer.get(section["positions"][0].at) if "positions" in section else None
            start = source.index if source and smaller.graph.opset == graph.opset else 0
            loss = probe(repr(section), smaller.graph, start)
            options.append(Option(repr(section), section, loss, predict_latency(smaller), flops))
            yield options[-1]
            is_dominated = any(each.flops <= flops and DOMINANCE_FACTOR * each.proxy_loss <= loss for each in earlier)
            if is_dominated or loss > get_max_loss():
                break
