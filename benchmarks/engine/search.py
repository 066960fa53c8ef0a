"""Measures `NeuroLogic.generate`, in the current version or in the baseline."""

import gc
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import torch
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from engine.meter import Costs, Meter
from engine.replay import ReplayState
from engine.worker import Workload
from harness.constants import GPT2
from neurologic_ltl import NeuroLogic

if find_spec("steertext_shared.decoding"):
    _PREFILL = "steertext_shared.decoding.language_model.LanguageModel.prefill"
    _TOP_K = "steertext_shared.decoding.search.compute_top_k"
else:  # the baseline's layout
    _PREFILL = "steertext_shared.compute.model.LanguageModel.start"
    _TOP_K = "steertext_shared.compute.search.top_k"

WARM_UP = Workload(["The"], ['zeppelin & "鑫"'], 12, {"beam_size": 2})
"""Builds the tables of the vocabulary and, as no token has all of "鑫", those of Unicode."""


def build_tiny_decoder(device: str = "cpu") -> NeuroLogic:
    """GPT-2's tokenizer, with one layer of random weights."""
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=16)).to(device)
    return NeuroLogic.from_model(model, AutoTokenizer.from_pretrained(GPT2))


def run_workload(decoder: NeuroLogic, workload: Workload) -> None:
    results = decoder.generate(
        workload.prompts,
        constraints=workload.formulas,
        batch_size=len(workload.prompts),
        min_new_tokens=workload.token_count,
        max_new_tokens=workload.token_count,
        **workload.settings,
    )
    if not all(result.satisfied for result in results):
        raise RuntimeError(f"a formula is unsatisfiable in {workload.token_count} tokens")


def time_constraints(table_path: Path, workloads: Sequence[Workload]) -> list[Costs]:
    return _measure_replayed(table_path, workloads, time.process_time)


def count_calls(table_path: Path, workloads: Sequence[Workload]) -> list[Costs]:
    """Count calls of Python functions and of C functions. Operators such as `+` are not calls."""
    call_count = 0

    def record_event(frame: object, event: str, argument: object) -> None:
        nonlocal call_count
        call_count += event in ("call", "c_call")

    return _measure_replayed(table_path, workloads, lambda: call_count, record_event)


def time_end_to_end(workloads: Sequence[Workload]) -> list[float]:
    """Time GPT-2 in fp32, after loading it."""
    decoder = NeuroLogic.from_pretrained(GPT2, device="cpu", precision="fp32")
    run_workload(decoder, WARM_UP)
    durations = []
    for workload in workloads:
        gc.collect()
        start = time.process_time()
        run_workload(decoder, workload)
        durations.append(time.process_time() - start)
    return durations


def _measure_replayed(
    table_path: Path,
    workloads: Sequence[Workload],
    clock: Callable[[], float],
    profile_fn: Callable | None = None,
) -> list[Costs]:
    decoder = build_tiny_decoder()
    state = ReplayState(table_path)
    meter = Meter(clock)
    advance = meter.wrap_model_call(state.advance)
    top_k = resolve_name(_TOP_K)
    all_costs = []
    with ExitStack() as patches:
        patches.enter_context(patch.object(state, "advance", advance))
        patches.enter_context(patch(_PREFILL, state.prefill))
        for name, module in list(sys.modules.items()):
            is_project_module = name.startswith(("neurologic_ltl", "steertext_shared"))
            if is_project_module and vars(module).get(top_k.__name__) is top_k:
                patches.enter_context(patch.object(module, top_k.__name__, meter.wrap_top_k(top_k)))
        for workload in workloads:
            gc.collect()
            sys.setprofile(profile_fn)
            with meter:
                run_workload(decoder, workload)
            sys.setprofile(None)
            all_costs.append(meter.costs)
    return all_costs
