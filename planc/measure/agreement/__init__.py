"""The drop: how much of its task's score a model loses against its original. Each kind of task has a module."""

from planc.measure.agreement.evaluator import Evaluator
from planc.measure.agreement.metric import Metric, load_metric
from planc.measure.agreement.plausibility import check_samples
from planc.measure.agreement.reference import Assessment, Reference
from planc.measure.user_code import load_function

__all__ = ["Assessment", "Evaluator", "Metric", "Reference", "check_samples", "load_function", "load_metric"]
