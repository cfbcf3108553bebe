"""Which target, provider and provider options a plan selects, and the checks that they agree."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from planc.base.errors import InputError, nearest
from planc.formats.plan import Plan, TargetName, Timed
from planc.formats.profile import Profile
from planc.runtime.device.onnxruntime_model import CPU, CUDA, TENSORRT
from planc.targets import get_default_target

OPENVINO = "OpenVINO"
"""Recorded as the provider where OpenVINO runs the model directly, without ONNX Runtime."""
PROVIDER_TARGETS: dict[str, TargetName] = {
    TENSORRT: "tensorrt",
    "NvTensorRTRTXExecutionProvider": "tensorrt",
    "OpenVINOExecutionProvider": "openvino",
    OPENVINO: "openvino",
}
"""Every other provider implies ONNX Runtime, on the architecture of the machine."""
DEFAULT_PROVIDERS: dict[TargetName | None, str] = {"tensorrt": TENSORRT, "openvino": OPENVINO}

_ALLOWED_OPTIONS = {
    CUDA: """device_id gpu_mem_limit arena_extend_strategy cudnn_conv_algo_search cudnn_conv_use_max_workspace
        cudnn_conv1d_pad_to_nc1d do_copy_in_default_stream enable_skip_layer_norm_strict_mode fuse_conv_bias
        prefer_nhwc sdpa_kernel use_ep_level_unified_stream use_tf32""",
    TENSORRT: """device_id trt_auxiliary_streams trt_bf16_enable trt_build_heuristics_enable
        trt_builder_optimization_level trt_context_memory_sharing_enable trt_cuda_graph_enable trt_dla_core
        trt_dla_enable trt_force_sequential_engine_build trt_fp16_enable trt_int8_enable trt_layer_norm_fp32_fallback
        trt_max_partition_iterations trt_max_workspace_size trt_min_subgraph_size trt_op_types_to_exclude
        trt_profile_max_shapes trt_profile_min_shapes trt_profile_opt_shapes trt_sparsity_enable trt_tactic_sources""",
    "NvTensorRTRTXExecutionProvider": """device_id nv_max_workspace_size nv_profile_max_shapes nv_profile_min_shapes
        nv_profile_opt_shapes""",
    "OpenVINOExecutionProvider": """device_type disable_dynamic_shapes enable_qdq_optimizer model_priority
        num_of_threads num_streams precision""",
    "CoreMLExecutionProvider": """AllowLowPrecisionAccumulationOnGPU EnableOnSubgraphs MLComputeUnits ModelFormat
        RequireStaticInputShapes SpecializationStrategy""",
    "DmlExecutionProvider": "device_filter device_id disable_metacommands performance_preference",
    "MIGraphXExecutionProvider": "device_id migraphx_exhaustive_tune migraphx_fp16_enable",
    "QNNExecutionProvider": """backend_type device_id enable_htp_fp16_precision htp_arch
        htp_graph_finalization_optimization_mode htp_performance_mode offload_graph_io_quantization
        soc_model vtcm_mb""",
    "XnnpackExecutionProvider": "intra_op_num_threads",
    "ACLExecutionProvider": "enable_fast_math",
    "DnnlExecutionProvider": "num_of_threads use_arena",
}
"""An allowlist, since plans come in pull requests: other options load libraries, name files or take pointers."""


@dataclass(frozen=True)
class RunnerSettings:
    target: TargetName | None = None
    """None for ONNX Runtime on the architecture of the machine that runs the model."""
    providers: tuple[str, ...] = (CPU,)
    provider_options: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1

    @property
    def runtime(self) -> str:
        return "openvino" if self.providers[0] == OPENVINO else "onnxruntime"


def create_settings(target: str | None, providers: Sequence[str] | None, threads: int, place: str) -> RunnerSettings:
    """Each of `target` and `providers` implies the other. Raises InputError if they contradict each other."""
    known_targets: tuple[TargetName, ...] = get_args(TargetName)
    stated = next((name for name in known_targets if name == target), None)
    if target is not None and stated is None:
        raise InputError(place, f"there is no target {target!r}", f"Use one of {', '.join(known_targets)}.")
    if not providers:
        return RunnerSettings(stated, (DEFAULT_PROVIDERS.get(stated, CPU),), threads=threads)
    implied = PROVIDER_TARGETS.get(providers[0])
    if stated and implied != (stated if stated in DEFAULT_PROVIDERS else None):
        cause = f"is {stated!r}, but the provider {providers[0]} implies {implied or 'an onnxruntime target'}"
        raise InputError(place, cause, "Remove one of the two: each implies the other.")
    return RunnerSettings(stated or implied, tuple(providers), threads=threads)


def resolve_plan_settings(plan: Plan | None, profile: Profile | None, place: str) -> RunnerSettings:
    """A `profile` replaces the plan's timing settings, but must not contradict its target."""
    timed = get_timing(plan)
    # With a profile, the default provider says nothing, even where the plan spells it out.
    is_provider_stated = "provider" in timed.model_fields_set and not (timed.profile and timed.provider == CPU)
    providers = [timed.provider] if is_provider_stated else None
    settings = create_settings(plan.target if plan else None, providers, timed.threads, f"{place}: target")
    _check_provider_options(settings.providers[0], timed.provider_options, f"{place}: allocation.provider_options")
    if profile is None:
        return replace(settings, provider_options=timed.provider_options)
    profile_target = get_profile_target(profile)
    if settings.target not in (None, profile_target):
        cause = f"is {settings.target!r}, but the profile {timed.profile} was measured for {profile_target!r}"
        fix = f"Remove the target, or run `planc profile --target {settings.target}` on the device."
        raise InputError(f"{place}: target", cause, fix)
    options = timed.provider_options if settings.providers[0] == profile.provider else {}
    return RunnerSettings(profile_target, (profile.provider,), options, profile.threads)


def get_timing(plan: Plan | None) -> Timed:
    return plan.allocation if plan and isinstance(plan.allocation, Timed) else Timed()


def get_profile_target(profile: Profile) -> TargetName:
    """Profiles of version 0.2 record no target. Their `device` ends in the value of `platform.machine()`."""
    machine = profile.device.rpartition(" ")[2]
    return profile.target or PROVIDER_TARGETS.get(profile.provider) or get_default_target(machine or "x86").name


def _check_provider_options(provider: str, options: Mapping[str, Any], place: str) -> None:
    allowed = _ALLOWED_OPTIONS.get(provider, "").split()
    for name in options:
        if name not in allowed:
            reason = "A plan cannot load libraries or name files, so it may set only known tuning options."
            alternatives = nearest(name, allowed) if allowed else f"{provider} has none."
            raise InputError(place, f"{name!r} is not allowed for {provider}", f"{reason} {alternatives}")
