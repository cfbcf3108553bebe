"""The one loop of the search. An objective is a sequence of goals, and each goal yields at most one candidate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from planc.base.arrays import Array
from planc.base.status import update_status
from planc.search.config import CONFIG
from planc.search.space import AXES, STRUCTURE, CandidateConfig, Observations, Sensitivities, find_masked_argmin
from planc.search.surrogate import Surrogate, estimate_proxy_loss, fit_surrogate
from planc.search.trials import Trial
from planc.techniques.option import MIN_SAVING

INT8_ONLY, WITH_BASELINE, WITHOUT_REFIT, ALL_TECHNIQUES = STAGES = range(4)
"""The stages of the sensitivity analysis."""
MAX_FAILURES = 12


@dataclass(frozen=True)
class Goal:
    minimize: str
    """The key of a prediction."""
    get_limits: Callable[[Observations], Mapping[str, float]]
    stage: int = ALL_TECHNIQUES
    build_fraction: float = 1
    """The fraction of the refits that may be spent up to this goal."""
    max_trials: int = CONFIG.trials_per_goal
    is_required: bool = False
    is_proposed: bool = True
    """False for a goal whose trials only inform the surrogate."""


def create_fastest_goals(get_max_loss: Callable[[Observations], float], *, is_thorough: bool) -> list[Goal]:
    """The cheap stages come first, so that a result exists early."""

    def create_goal(fraction: float, stage: int = ALL_TECHNIQUES) -> Goal:
        return Goal(
            "latency", lambda each: {"proxy_loss": fraction * get_max_loss(each)}, stage, min(fraction / 1.5, 1)
        )

    mildest, *fractions = CONFIG.loss_fractions[0 if is_thorough else 2 :]
    return [
        *(create_goal(CONFIG.int8_fraction, stage) for stage in (INT8_ONLY, WITH_BASELINE)),
        replace(create_goal(CONFIG.scout_fraction, WITHOUT_REFIT), max_trials=1, is_proposed=False),
        create_goal(mildest, WITHOUT_REFIT),
        *map(create_goal, fractions),
    ]


def create_frontier_goals() -> list[Goal]:
    def create_goal(index: int, drop: float) -> Goal:
        fraction = index / len(CONFIG.frontier_drops)
        return Goal(
            "latency", lambda each: {"proxy_loss": estimate_proxy_loss(each, drop)}, ALL_TECHNIQUES, fraction, 2
        )

    return [create_goal(index, drop) for index, drop in enumerate(CONFIG.frontier_drops, 1)]


def create_budget_goals(limits: Mapping[str, float]) -> list[Goal]:
    return [Goal("proxy_loss", lambda _: limits, max_trials=4 * CONFIG.trials_per_goal, is_required=True)]


def propose_candidates(
    objective: Sequence[Goal],
    get_sensitivities: Callable[[int], Sensitivities],
    get_trial: Callable[[CandidateConfig], Trial],
    trials: list[Trial],
    max_builds: int,
    cost_to_beat: float,
) -> Iterator[Trial]:
    """Yield the best trial for each goal, if it is clearly better than the one before. New ones join `trials`.

    A structure costs a refit, so only `max_builds` new ones are tried, unless a required goal needs more.
    """
    previous, build_count = cost_to_beat, 0
    for number, goal in enumerate(objective):
        sensitivities, remaining = get_sensitivities(goal.stage), goal.max_trials
        update_status("trying candidates", fraction_done=(1 + goal.stage**2 + number) / (10 + 1.3 * len(objective)))
        while True:
            surrogate = fit_surrogate(sensitivities, trials)
            costs, limits = surrogate.predictions[goal.minimize], goal.get_limits(surrogate.observations)
            feasible = np.isfinite(surrogate.predictions["proxy_loss"]) & (costs < (1 - MIN_SAVING) * previous)
            for name, limit in limits.items():
                feasible &= surrogate.predictions[name] <= limit
            if goal.stage < WITHOUT_REFIT:  # Trials of an earlier search must not displace int8 from the head.
                feasible[1:], feasible[:, 1:], feasible[:, :, 1:] = False, False, False
            measured, built = _get_trial_masks(surrogate)
            incumbent = find_masked_argmin(costs, feasible & measured)
            untried = feasible & ~measured & (costs < (1 - MIN_SAVING) * (costs[incumbent] if incumbent else np.inf))
            proposal = find_masked_argmin(costs, untried & built)
            if build_count < round(goal.build_fraction * max_builds + 0.01) or (
                goal.is_required and not (proposal or incumbent)
            ):
                most = (1 - MIN_SAVING) * costs[proposal] if proposal else np.inf
                proposal = find_masked_argmin(costs, untried & (costs < most)) or proposal
            if proposal is None or not remaining or len(trials) - len(surrogate.trials) >= MAX_FAILURES:
                break
            trials.append(get_trial(surrogate.get_config(proposal)))
            build_count += not built[proposal]
            remaining -= not trials[-1].failed_axes
        if incumbent and goal.is_proposed:
            previous = costs[incumbent]
            yield surrogate.trials[incumbent]


def _get_trial_masks(surrogate: Surrogate) -> tuple[Array, Array]:
    """Return which candidates were measured, and which need no new refit."""
    measured = np.zeros(surrogate.predictions["latency"].shape, bool)
    for index in surrogate.trials:
        measured[index] = True
    return measured, np.broadcast_to(measured.any(axis=tuple(AXES[STRUCTURE + 1 :]), keepdims=True), measured.shape)
