"""Timing each layer of a model in float and in int8."""

from functools import partial

from planc.base.failures import call_or_log
from planc.base.notes import gathering
from planc.formats.cuts import Int8
from planc.graph.trace import Traced, trace
from planc.measure.latency import LatencyBenchmark
from planc.measure.prices import Prices, layer_key, product_times, work_by_layer
from planc.passes.channels.allocation.latency import read_profile
from planc.passes.context import Context
from planc.passes.int8.layers import find_matrix_products, quantizable
from planc.passes.int8.quantize import quantize
from planc.runtime.settings import get_timing


def obtain_prices(context: Context, model: Traced) -> Prices:
    """Return the prices from the plan's profile if it has one, and else measure them."""
    if (path := get_timing(context.plan).profile) is None:
        return measure_prices(model, LatencyBenchmark(model, context.runner), int8=True)
    layers = read_profile(context, path).layers
    float_times, int8_times = ({key: times[index] for key, times in layers.items()} for index in (0, 1))
    return Prices(model, float_times, int8_times)


def measure_prices(model: Traced, benchmark: LatencyBenchmark, *, int8: bool) -> Prices:
    """The profiler gives each layer's fraction of the time, and the benchmark the total on the plan's threads."""
    target = benchmark.runner.target
    keys = [layer_key(model, node) for node in work_by_layer(model)]

    def measure_layers(traced: Traced) -> dict[str, float]:
        times = product_times(traced, benchmark.runner) + 1e-6
        total = benchmark.measure_ratio(traced.graph) * benchmark.milliseconds
        return dict(zip(keys, (times * total / times.sum()).tolist(), strict=True))

    float_times = measure_layers(model) if keys else {}
    if not (keys and int8 and quantizable(model, target.quantization)):
        return Prices(model, float_times, {})

    def price_int8(products_as_convolutions: bool) -> Prices:
        form = {"products_as_convolutions": products_as_convolutions}
        section = Int8(scheme=target.name, activations="static", lstm_scales="tensor").model_copy(update=form)
        with gathering():
            quantized = trace(quantize(model, section, None), model.sizes)
        return Prices(model, float_times, measure_layers(quantized), products_as_convolutions)

    products = find_matrix_products(model, target.quantization)
    has_two_forms = target.quantization.may_prefer_convolutions and any(model.rank(each.data) > 2 for each in products)
    # If no form runs, the probes of the selection isolate the layer that fails.
    candidates = (
        call_or_log("the int8 prices", partial(price_int8, form)) for form in [False, True][: 1 + has_two_forms]
    )
    unpriced = Prices(model, float_times, {})
    return min(filter(None, candidates), key=lambda prices: sum(prices.integers.values()), default=unpriced)
