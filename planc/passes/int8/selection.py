"""Choosing the layers that stay float: those where int8 loses too much accuracy for the time that it gains."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from planc.base.arrays import Array
from planc.base.failures import call_or_log
from planc.data.dataset import Dataset
from planc.formats.cuts import FloatReason, Int8
from planc.graph.layers import Layer
from planc.graph.operators import Trait, has
from planc.graph.trace import Traced
from planc.measure.agreement import Evaluator
from planc.measure.counts import count
from planc.measure.prices import Prices, layer_key
from planc.passes.context import Context
from planc.passes.int8.baseline import MAX_PARAMETERS, list_baseline_methods
from planc.passes.int8.layers import find_matrix_products, is_convolution, quantizable
from planc.passes.int8.partition import count_conversions, find_cheapest_partition, iterate_careful_partitions
from planc.passes.int8.precision import Precision, exclude_layers, resolve_template
from planc.passes.int8.quantize import calibrate_model, quantize
from planc.passes.int8.reasons import find_kept_layers
from planc.passes.int8.sensitivity import bisect_sensitivities
from planc.passes.int8.smoothing import choose_input_transforms

PROBE_FLOPS = 1.2e12
PROBE_SAMPLES = 12
PROBE_COUNT_RANGE = (6, 24)
MAX_REFIT_LOSS_RATIO = 0.8
"""A refit costs as much as all probes together. It is not tried again if it leaves more of the proxy loss than this."""
MIN_PRODUCT_FRACTION = 0.2
"""Matrix products get smoothing and static ranges only if they take this fraction of the time."""
ROW_SCALING_FIXED_MACS, ROW_SCALING_INPUT_MACS, ROW_SCALING_OUTPUT_MACS = 100_000, 25, 8
"""The cost of a dynamic range, in float MACs: once, for each input value, and for each output value."""

logger = logging.getLogger(__name__)


def iterate_precisions(context: Context, prices: Prices, evaluator: Evaluator) -> Iterator[Precision]:
    """Yield precisions lazily, from the fastest to the most careful. Those that fail are logged and skipped.

    The first costs one calibration and one assessment. Layers are probed only when a later one is requested.
    """
    selector = _Selector(context, prices, evaluator)
    if selector.allowed.any():
        yield from filter(None, selector.iterate_precisions())


def find_baseline(context: Context, prices: Prices, evaluator: Evaluator, max_drop: float) -> Precision | None:
    """Return ONNX Runtime's quantizer with its best calibration method, or None if it fails or does not apply.

    All methods give the same speed, so the first whose drop is within `max_drop` is taken.
    """
    selector, precisions = _Selector(context, prices, evaluator), list[Precision]()
    is_too_large = count(prices.model).totals.params > MAX_PARAMETERS
    if context.target.runtime != "onnxruntime" or is_too_large or not selector.allowed.any():
        return None
    kept: dict[str, FloatReason] = dict.fromkeys(sorted(find_kept_layers(context, prices.model)), "keep_float")
    for method in list_baseline_methods(prices.model):
        activations = "dynamic" if method == "dynamic" else "static"
        template = Int8.model_validate({"scheme": context.target.name, "activations": activations, "baseline": method})
        if precision := selector.assess_template(exclude_layers(template, kept)):
            if (precision.agreement.drop or 0) <= max_drop:
                return precision
            precisions.append(precision)
    return min(precisions, key=lambda each: each.agreement.drop or 0, default=None)


@dataclass(frozen=True)
class _Selector:
    context: Context
    prices: Prices
    evaluator: Evaluator

    @property
    def model(self) -> Traced:
        return self.prices.model

    @property
    def dataset(self) -> Dataset:
        return self.context.require_splits("use", "int8").calibration

    @cached_property
    def layers(self) -> list[Layer]:
        return quantizable(self.model, self.context.target.quantization)

    @cached_property
    def keys(self) -> list[str]:
        return [layer_key(self.model, layer.node) for layer in self.layers]

    @cached_property
    def allowed(self) -> Array:
        kept = find_kept_layers(self.context, self.model)
        return np.array([key not in kept for key in self.keys], bool)

    @cached_property
    def conversion_costs(self) -> Array:
        conversion_time = self.context.target.quantization.conversion_macs * self.prices.float_rate
        return count_conversions(self.model, self.layers) * conversion_time

    @cached_property
    def objective(self) -> tuple[Array, Array]:
        """Each layer's gain from int8 and the conversion costs: in time, or in file size if no time can be gained."""
        times = [self.prices.floats.get(key, 0) - self.prices.integers.get(key, 0) for key in self.keys]
        gains = np.where(self.allowed, times - self._estimate_row_scaling_times(self.method), -np.inf)
        if self.prices.integers and find_cheapest_partition(-gains, self.conversion_costs).any():
            return gains, self.conversion_costs
        sizes = [prod(layer.weight_shape) for layer in self.layers]
        return np.where(self.allowed, sizes, -np.inf), np.zeros_like(self.conversion_costs)

    @cached_property
    def fastest_mask(self) -> Array:
        gains, conversion_costs = self.objective
        return find_cheapest_partition(-gains, conversion_costs)

    def iterate_precisions(self) -> Iterator[Precision | None]:
        if (method := call_or_log("the int8 calibration", lambda: self.method)) is None:
            return
        yield (plain := self.assess_template(self.restrict_template(method, self.fastest_mask)))
        if method.static or method.lstm_scales == "tensor":
            method = method.model_copy(update={"static": [], "lstm_scales": "channel"})
            yield (plain := self.assess_template(self.restrict_template(method, self.fastest_mask)))
        convolutions, refit_pays = np.array([is_convolution(layer) for layer in self.layers]), True
        masks = list(iterate_careful_partitions(self._measure_sensitivities(method), *self.objective))
        # Depthwise layers amplify the errors that a refit removes. Without any, a second partition is tried first.
        first_refit = 0 if len(masks) == 1 or any(layer.depthwise for layer in self.layers) else 1
        for index, mask in enumerate(masks):
            template = self.restrict_template(method, mask)
            if (mask != self.fastest_mask).any():
                yield (plain := self.assess_template(template))
            if plain and refit_pays and index >= first_refit and convolutions[mask].any():
                yield (refitted := self.assess_template(template.model_copy(update={"refit": True})))
                refit_pays = refitted is not None and refitted.proxy_loss < MAX_REFIT_LOSS_RATIO * plain.proxy_loss

    def restrict_template(self, template: Int8, mask: Array) -> Int8:
        """Return `template` with only the layers in `mask` quantized."""
        reasons: dict[str, FloatReason] = {
            key: "keep_float" if not self.allowed[index] else "sensitive" if self.fastest_mask[index] else "no_gain"
            for index, key in enumerate(self.keys)
            if not mask[index]
        }
        return exclude_layers(template, reasons)

    def assess_template(self, template: Int8) -> Precision | None:
        section = resolve_template(template, self.model)
        assessment = call_or_log(
            section.text(), lambda: self.evaluator.assess(quantize(self.model, section, self.dataset))
        )
        if assessment is None:
            return None
        mask = np.array([key not in template.reasons for key in self.keys])
        milliseconds = sum(self.prices.times(template.reasons).values()) + float(mask @ self.conversion_costs @ ~mask)
        milliseconds += float(self._estimate_row_scaling_times(template) @ mask)
        logger.debug("%s: %.3g ms, drop %s", section.text(), milliseconds, assessment.agreement.drop)
        return Precision(template, milliseconds, assessment)

    def _estimate_row_scaling_times(self, template: Int8) -> Array:
        """Return the milliseconds that a dynamic range adds to each layer. `prices` has those of static ranges."""
        macs = np.zeros(len(self.layers))
        for index, layer in enumerate(self.layers):
            is_dynamic = template.activations == "dynamic" and self.keys[index] not in template.static
            if is_dynamic and has(layer.node.op, Trait.MULTIPLIES):
                reader_count = sum(other.data == layer.data for other in self.layers)
                input_macs = ROW_SCALING_FIXED_MACS + ROW_SCALING_INPUT_MACS * (self.model.size(layer.data) or 0)
                macs[index] = input_macs / reader_count + ROW_SCALING_OUTPUT_MACS * (self.model.size(layer.output) or 0)
        return macs * self.prices.float_rate

    @cached_property
    def method(self) -> Int8:
        """The template before any layer is excluded."""
        spec, times = self.context.target.quantization, self.prices.floats
        method = Int8(scheme=self.context.target.name, activations="dynamic")
        if spec.may_prefer_convolutions and self.prices.products_as_convolutions in (True, None):
            method = method.model_copy(update={"products_as_convolutions": True})
        if not all(layer.plain for layer in self.layers):
            method = method.model_copy(update={"lstm_scales": "tensor"})
        calibrated = calibrate_model(self.model, method, self.dataset)
        keys = {layer.name: layer_key(self.model, layer.node) for layer in find_matrix_products(self.model, spec)}
        if sum(times.get(key, 0) for key in keys.values()) < MIN_PRODUCT_FRACTION * sum(times.values()):
            return method
        products = find_matrix_products(calibrated.model, spec)
        smoothed, static = choose_input_transforms(calibrated.model, products, calibrated.statistics, spec)
        return method.model_copy(
            update={"smoothed": [keys[name] for name in smoothed], "static": [keys[name] for name in static]}
        )

    def _measure_sensitivities(self, method: Int8) -> Array:
        evaluator, indices = self.evaluator.first(PROBE_SAMPLES), np.flatnonzero(self.fastest_mask)

        def measure_loss(positions: range) -> float:
            mask = np.isin(np.arange(len(self.layers)), indices[positions])
            section = resolve_template(self.restrict_template(method, mask), self.model)
            loss = call_or_log(
                "an int8 probe", lambda: evaluator.compute_proxy_loss(quantize(self.model, section, self.dataset))
            )
            return np.inf if loss is None or np.isnan(loss) else loss

        affordable_count = PROBE_FLOPS / (PROBE_SAMPLES * max(count(self.model).totals.flops, 1))
        sensitivities = np.full(len(self.layers), np.inf)
        sensitivities[indices] = bisect_sensitivities(
            len(indices), measure_loss, int(np.clip(affordable_count, *PROBE_COUNT_RANGE))
        )
        return sensitivities
