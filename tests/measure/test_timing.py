"""Timing on a simulated machine, whose clocks the tests drive."""

from itertools import count, cycle
from types import SimpleNamespace

import pytest

from planc.measure.timing import summarize_rounds
from planc.runtime.base_runner import Rounds
from planc.runtime.device import rounds


class Machine:
    def __init__(self, monkeypatch, tick=0.0):
        self.wall, self.own, self.calls = 0.0, 0.0, []

        def thread_time():
            self.own += 1e-3 if tick else 1e-9
            return self.own // tick * tick if tick else self.own

        monkeypatch.setattr(rounds, "time", SimpleNamespace(perf_counter=lambda: self.wall, thread_time=thread_time))

    def session(self, name, costs, waits=(0,), alone=True):
        """Each run works for the next of `costs`, and waits for a core for the next of `waits`."""
        waits = cycle(waits)

        def run():
            cost = next(costs) + 100 * (name not in self.calls)
            self.calls.append(name)
            self.own, self.wall = self.own + cost, self.wall + cost + next(waits)

        return SimpleNamespace(place=name, create_timed_call=lambda _: run, runs_on_calling_thread=alone)


def timed(*sessions):
    measured = rounds.measure_rounds(sessions, [{}] * len(sessions), 0, 10)
    return summarize_rounds([session.place for session in sessions], Rounds(*measured))


def test_waiting_for_a_core_does_not_count(monkeypatch):
    machine = Machine(monkeypatch)
    slow, fast = timed(machine.session("slow", cycle([0.05]), [0.2]), machine.session("fast", cycle([0.03]), [0.01]))
    assert (slow.median_ms, fast.median_ms, fast.share) == pytest.approx((50, 30, 0.6))
    assert fast.steady


def test_models_take_turns_after_warming_up_and_drift_cancels(monkeypatch):
    machine = Machine(monkeypatch)
    slow, fast = timed(
        *(machine.session(name, map(cost.__mul__, count(1))) for name, cost in (("slow", 0.4), ("fast", 0.1)))
    )
    assert machine.calls[4:8] == ["slow", "fast", "fast", "slow"]
    assert (slow.share, fast.share, fast.rounds) == (1, pytest.approx(0.25), 10)
    assert (fast.low_ms, fast.median_ms, fast.high_ms) == pytest.approx((525, 750, 975))
    assert not fast.steady


def test_on_several_threads_the_undisturbed_runs_count(monkeypatch):
    """Both models are held up in six rounds of ten."""
    machine = Machine(monkeypatch)
    long = machine.session("long", cycle([0.001]), [0.029, 0.1, 0.1, 0.2, 0.029], alone=False)
    short = machine.session("short", cycle([0.001]), [0.002, 0.05, 0.05, 0.05, 0.002], alone=False)
    assert [one.median_ms for one in timed(long, short)] == pytest.approx([30, 3])


def test_a_coarse_thread_clock_is_not_used(monkeypatch):
    [one] = timed(Machine(monkeypatch, tick=0.0156).session("short", cycle([0.002])))
    assert one.median_ms == pytest.approx(2)


def test_a_lucky_run_does_not_count(monkeypatch):
    machine = Machine(monkeypatch)
    _, short = timed(machine.session("long", cycle([0.003])), machine.session("short", cycle([0.002] * 9 + [0.001])))
    assert short.share == pytest.approx(2 / 3, rel=1e-3)
