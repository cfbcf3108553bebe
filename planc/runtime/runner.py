"""Creating the runner for a plan, or for the options of a command."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from planc.base.errors import InputError
from planc.formats.plan import Budget, Plan, TargetName
from planc.formats.profile import Profile
from planc.runtime.base_runner import Runner as Runner
from planc.runtime.base_runner import get_architecture
from planc.runtime.device.onnxruntime_model import CPU, require_installed
from planc.runtime.imports import import_onnxruntime
from planc.runtime.loaded_model import LoadedModel as LoadedModel
from planc.runtime.local_runner import LocalRunner
from planc.runtime.settings import OPENVINO, RunnerSettings, create_settings, get_timing, resolve_plan_settings

MEASURE_ON_DEVICE = "Measure on the device with --runner, or name a file from `planc profile` in the plan."


def create_runner(
    plan: Plan | None = None,
    command: str | None = None,
    *,
    profile: Profile | None = None,
    target: TargetName | None = None,
    place: str = "the plan",
) -> Runner:
    """Return the runner for `plan`, whose `allocation.profile` is `profile`.

    `command` is the value of --runner. `target` is that of a lock, and overrides the plan. If this machine cannot run
    the target, ONNX Runtime on its CPU stands in: see `Runner.timing_caveat`.
    """
    settings, timed = resolve_plan_settings(plan, profile, place), get_timing(plan)
    if target and settings.target != target:
        is_compatible = settings.target is None and target.startswith("onnxruntime")
        settings = (
            replace(settings, target=target) if is_compatible else create_settings(target, None, timed.threads, place)
        )
    if command is not None:
        return _connect(settings, command)
    provider_error = _find_provider_error(settings)
    runner = LocalRunner(replace(settings, providers=(CPU,), provider_options={}) if provider_error else settings)
    runner.predicts_latency = provider_error is not None
    if timed.profile:
        return runner
    if provider_error and "provider" in timed.model_fields_set:
        runner.timing_error = provider_error
    elif reason := f"it has no {settings.providers[0]}" if provider_error else _find_architecture_mismatch(runner):
        cause = f"this machine cannot time {runner.target.name}, since {reason}"
        source = "operation counts, which usually overstates it" if provider_error else "the times of another CPU"
        runner.timing_caveat = (
            f"The speed-up is predicted from {source}: {cause}. "
            f"The drop is measured in ONNX Runtime on this machine. {MEASURE_ON_DEVICE}"
        )
        if isinstance(timed, Budget) and timed.max_latency is not None:
            runner.timing_error = InputError(f"{place}: max_latency", cause, MEASURE_ON_DEVICE)
    return runner


def open_runner(
    target: str | None = None,
    providers: Sequence[str] | None = None,
    threads: int = 1,
    command: str | None = None,
    provider_options: Mapping[str, Any] | None = None,
) -> Runner:
    """Return the runner for --target, --provider, --threads and --runner. Nothing stands in for timing."""
    settings = create_settings(target, providers, threads, "--target")
    if provider_options:
        if settings.providers[0] in (CPU, OPENVINO):
            raise InputError("--provider-option", f"{settings.providers[0]} has no options", "Pass --provider too.")
        settings = replace(settings, provider_options=provider_options)
    if command is not None:
        return _connect(settings, command)
    runner = LocalRunner(settings)
    if settings.target and (reason := _find_architecture_mismatch(runner)):
        cause = f"this machine cannot time {runner.target.name}, since {reason}"
        runner.timing_error = InputError("--target", cause, "Run on the device, or reach it with --runner.")
    return runner


def _connect(settings: RunnerSettings, command: str) -> Runner:
    from planc.runtime.remote_runner import RemoteRunner

    return RemoteRunner(settings, command)


def _find_provider_error(settings: RunnerSettings) -> InputError | None:
    if settings.providers[0] in (CPU, OPENVINO):
        return None
    try:
        require_installed(settings.providers, import_onnxruntime().get_available_providers())
    except InputError as error:
        return error
    return None


def _find_architecture_mismatch(runner: Runner) -> str | None:
    machine = platform.machine()
    is_match = runner.settings.target is None or runner.target.architecture in (None, get_architecture(machine))
    return None if is_match else f"its architecture is {machine}"
