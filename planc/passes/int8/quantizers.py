"""Choosing the scale and the zero point of each tensor of a region."""

from planc.base.memo import memoize
from planc.graph.operators import Trait, has
from planc.passes.int8.builder import QdqBuilder
from planc.passes.int8.layers import find_post_processing
from planc.passes.int8.ranges import Quantizer, cover_range
from planc.passes.int8.region import Region, get_clip_bounds, get_data_inputs

OUTPUT_HEADROOM = 0.1
"""Above the highest value of a last layer, as a fraction of its range."""


class QuantizerAssignment:
    def __init__(self, builder: QdqBuilder, region: Region) -> None:
        self._builder, self._traced, self._region = builder, builder.traced, region
        self._post_processing = memoize(self._traced, find_post_processing, lambda: find_post_processing(self._traced))
        self._groups: dict[str, set[str]] = {}
        """Tensors that a scale-preserving operator with several inputs forces to share one quantizer."""
        if "Concat" in builder.spec.scale_preserving_operators:
            for node in region.nodes:
                names = (*node.outputs, *get_data_inputs(node))
                group = set(names).union(*(self._groups.get(name, ()) for name in names))
                self._groups |= dict.fromkeys(group, group)

    def get_input_quantizer(self, name: str) -> Quantizer:
        """Return the quantizer of a tensor that is computed in float."""
        if name not in self._groups:
            return self._fit(name)
        lows, highs = zip(*(self._fit(member).bounds for member in self._groups[name]), strict=True)
        return cover_range(min(lows), max(highs), symmetric=self._builder.spec.symmetric_activations)

    def get_output_quantizer(self, name: str) -> Quantizer:
        """Return the quantizer of a tensor that an integer kernel computes."""
        users = self._traced.graph.users[name]
        if users and users[0] in self._region.absorbed:
            low, high = get_clip_bounds(self._traced, users[0])
            bounds = self._fit_for_users(users[0].output).bounds
            return cover_range(max(bounds[0], low), min(bounds[1], high))
        quantizer = self._fit_for_users(name)
        if gate := next((user for user in users if user.op == "HardSigmoid" and user in self._region.nodes), None):
            # The input at which the gate is zero must be representable.
            low = get_clip_bounds(self._traced, gate)[0]
            covering = cover_range(min(quantizer.bounds[0], low), quantizer.bounds[1])
            step_count = max(1, int(-low / covering.scale))
            zero_point = round(covering.zero_point * covering.scale * step_count / -low)
            return Quantizer(-low / step_count, max(step_count, zero_point))
        return quantizer

    def _fit_for_users(self, name: str) -> Quantizer:
        """A tensor that only a Concat reads takes its quantizer: it is rounded once, and the Concat only copies."""
        user = self._traced.graph.only_user(name)
        if user and user.op == "Concat" and user in self._region.nodes:
            return self.get_output_quantizer(user.output)
        statistics, users = self._builder.statistics.get(name), self._traced.graph.users[name]
        quantizer = self._builder.fit_quantizer(statistics, name)
        if statistics is None or not (self._builder.spec.widens_ranges and self._post_processing.issuperset(users)):
            return quantizer
        # The rare high values of a last layer are the model's answers, such as the logits of detected objects.
        low, high = quantizer.bounds
        if not any(has(user.op, Trait.POINTWISE) for user in users):
            high = max(high, float(statistics.maxima.max()))
        return cover_range(low, high + OUTPUT_HEADROOM * (high - low))

    def _fit(self, name: str) -> Quantizer:
        if self._traced.is_constant(name):
            return cover_range((values := self._traced.floats(name)).min(), values.max())
        return self._builder.fit_quantizer(self._builder.statistics.get(name))
