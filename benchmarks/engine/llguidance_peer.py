"""Top-k sampling under llguidance's masks, on the replayed log-probabilities."""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from llguidance import LLExecutor, LLMatcher
from llguidance import torch as bitmasks
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from engine.meter import Costs, Meter
from engine.replay import ReplayState
from engine.worker import Workload
from harness.constants import GPT2
from steertext_shared.decoding.search import compute_top_k


def build_grammar(formula: str) -> str:
    """For "a & b", intersect one regex per word, which has it whole and in any letter case."""
    regexes = (
        f"/(?s)(.*[^A-Za-z0-9])?(?i:{word})([^A-Za-z0-9].*)?/" for word in formula.split(" & ")
    )
    return LLMatcher.grammar_from_lark(f"start: TEXT\nTEXT: {' & '.join(regexes)}")


def time_sampling(table_path: Path, workloads: Sequence[Workload]) -> list[tuple[Costs, float]]:
    """Return each workload's costs, and the fraction of its texts that have all their words."""
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    peer_tokenizer = from_tokenizer(tokenizer)
    executor = LLExecutor(1)
    state = ReplayState(table_path)
    meter = Meter(time.process_time)
    advance = meter.wrap_model_call(state.advance)
    top_k = meter.wrap_top_k(compute_top_k)
    torch.manual_seed(0)
    results = []
    for workload in workloads:
        with meter:
            grammars = map(build_grammar, workload.formulas)
            matchers = [LLMatcher(peer_tokenizer, grammar) for grammar in grammars]
            indexed_matchers = [(matcher, row) for row, matcher in enumerate(matchers)]
            bitmask = bitmasks.allocate_token_bitmask(len(matchers), len(tokenizer))
            tokens = [tokenizer.encode(prompt)[-1] for prompt in workload.prompts]
            for _ in range(workload.token_count):
                advance((), tokens)
                bitmasks.fill_next_token_bitmask_par(executor, indexed_matchers, bitmask)
                bitmasks.apply_token_bitmask_inplace(state.log_probs, bitmask)
                state.log_probs[:, tokenizer.eos_token_id] = -torch.inf
                log_probs, candidates = top_k(state.log_probs, workload.settings["top_k"])
                probabilities = (log_probs / workload.settings["temperature"]).softmax(1)
                tokens = candidates.gather(1, probabilities.multinomial(1))[:, 0].tolist()
                bitmasks.consume_token_par(executor, list(zip(matchers, tokens, strict=True)))
        if errors := [matcher.get_error() for matcher in matchers if matcher.is_error()]:
            raise RuntimeError(f"llguidance failed: {errors[0]}")
        satisfied_count = sum(matcher.is_accepting() for matcher in matchers)
        results.append((meter.costs, satisfied_count / len(matchers)))
    return results
