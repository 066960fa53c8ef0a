"""`RequestPool` under a scheduler that reorders rows, preempts requests and verifies drafts."""

import random
from dataclasses import dataclass, field

import pytest
import torch

from neurologic_ltl import SearchConfig, UnsatisfiableError, parse, satisfies
from neurologic_ltl.integrations import request_pool
from neurologic_ltl.integrations.request_pool import ConstraintRequest, RequestPool, ScoreRow
from neurologic_ltl.modeling import SearchVocabulary
from tiny_models import build_tiny_tokenizer

END_TOKEN = 2
FORMULAS = [
    "fox & snow & !cat",
    'starts("the hen") & words() == 4',
    'count(dog) == 2 & ends("北京")',
    "(words() <= 2 & fox) | (starts(hen) & snow)",  # needs the joint planner
    "snow before fox",
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@dataclass
class Job:
    formula: str
    prompt: list[int]
    budget: int = 18
    config: SearchConfig = field(default_factory=SearchConfig)
    script: list[int] = field(default_factory=list)
    """The likeliest token at each step."""
    output: list[int] = field(default_factory=list)
    error: Exception | None = None

    @property
    def is_finished(self):
        return self.error or END_TOKEN in self.output or len(self.output) >= self.budget

    def compute_scores(self, length, width):
        generator = torch.Generator().manual_seed(100 * len(self.formula) + length)
        scores = 3 * torch.randn(width, generator=generator)
        scores[self.script[length : length + 1]] = 40
        return scores


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = build_tiny_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    return SearchVocabulary(tokenizer)


def run_jobs(vocabulary, jobs, *, slot_count=1, drafts=None, preemption_rate=0, device="cpu"):
    """Decode greedily. `drafts` has each formula's draft tokens, some of which are replaced."""
    rng = random.Random(0)
    pool = RequestPool(vocabulary)
    waiting = list(jobs)
    running = {}
    while waiting or running:
        for slot in range(slot_count):
            if waiting and slot not in running and rng.random() < 0.5:
                job = running[slot] = waiting.pop(0)
                request = ConstraintRequest(
                    parse(job.formula), job.config, job.budget, (END_TOKEN,)
                )
                pool.add_request(slot, request)
        slots = [slot for slot in rng.sample(list(running), len(running)) if rng.random() < 0.9]
        rows = {slot: [] for slot in slots}
        row_scores = []
        for slot in slots:
            job = running[slot]
            start = len(job.output)
            draft = drafts[job.formula][start : start + rng.randrange(4)] if drafts else []
            draft = [rng.choice([token] * 4 + [-1, 50]) for token in draft]
            for length, token in enumerate([(job.prompt + job.output)[-1], *draft], start):
                rows[slot].append(ScoreRow(len(row_scores), length, token))
                row_scores.append(job.compute_scores(length, len(vocabulary.tokenizer)))
        if not slots:
            continue
        scores = torch.stack(row_scores).to(device)
        errors = pool.constrain_scores(
            scores, rows, lambda s: running[s].prompt + running[s].output
        )
        tokens = scores.argmax(1).tolist()
        for slot in slots:
            job = running[slot]
            job.error = errors.get(slot)
            for depth, row in enumerate(rows[slot]):
                if job.is_finished or (depth and row.last_token != job.output[-1]):
                    break
                job.output.append(tokens[row.row_index])
            if job.is_finished:
                del running[slot]
            elif rng.random() < preemption_rate:
                waiting.insert(0, running.pop(slot))
    return jobs


def build_jobs(vocabulary, prompt="The cat sat."):
    return [Job(formula, vocabulary.tokenizer.encode(prompt)) for formula in FORMULAS]


@pytest.mark.parametrize("device", DEVICES)
def test_output_is_independent_of_the_batch_and_of_draft_tokens(vocabulary, device):
    jobs = run_jobs(vocabulary, build_jobs(vocabulary), device=device)
    expected = {job.formula: job.output for job in jobs}
    assert all(satisfies(vocabulary.decode(job.output), job.formula) for job in jobs)
    jobs = run_jobs(
        vocabulary, build_jobs(vocabulary), slot_count=3, drafts=expected, device=device
    )
    assert {job.formula: job.output for job in jobs} == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("prompt", ["The cat sat.", "The cat sat.</s><think>"])
def test_preempted_and_paused_requests_satisfy_their_formulas(
    vocabulary, prompt, device, monkeypatch
):
    monkeypatch.setattr(request_pool, "_MAX_IDLE_STEPS", 1)
    monkeypatch.setattr("neurologic_ltl.decoding.reasoning_tags.DEFAULT_TOKEN_BUDGET", 8)
    jobs = build_jobs(vocabulary, prompt)
    for job in run_jobs(vocabulary, jobs, slot_count=3, preemption_rate=0.1, device=device):
        text = vocabulary.decode(job.output)
        answer = text.partition("</think>")[2] if prompt.endswith("<think>") else text
        assert satisfies(answer, job.formula)


@pytest.mark.parametrize(("budget", "is_reasoning"), [(60, True), (2, False)])
def test_model_opens_reasoning_only_if_the_budget_allows(vocabulary, budget, is_reasoning):
    encode = vocabulary.tokenizer.encode
    script = encode("<think> cat</think> dog</s>")
    job = Job("dog & !cat", encode("The hen</s>"), budget, script=script)
    run_jobs(vocabulary, [job], preemption_rate=0.5)
    reasoning, _, answer = vocabulary.decode(job.output).rpartition("</think>")
    assert reasoning == "<think> cat" * is_reasoning and satisfies(answer, job.formula)


def test_an_impossible_formula_fails_only_its_request(vocabulary):
    prompt = vocabulary.tokenizer.encode("The cat.")
    jobs = [Job("fox & !fox", prompt), Job("fox", prompt), Job("fox & snow & hen", prompt, 2)]
    run_jobs(vocabulary, jobs, slot_count=3)
    assert [type(job.error) for job in jobs] == [UnsatisfiableError, type(None), UnsatisfiableError]
    assert satisfies(vocabulary.decode(jobs[1].output), "fox")


def test_a_row_of_nan_scores_follows_its_plan(vocabulary):
    job = Job("fox & snow", vocabulary.tokenizer.encode("The cat."))
    job.compute_scores = lambda length, width: torch.full((width,), torch.nan)
    run_jobs(vocabulary, [job])
    assert vocabulary.decode(job.output).split() in (["fox", "snow"], ["snow", "fox"])
