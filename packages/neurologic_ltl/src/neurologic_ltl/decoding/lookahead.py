"""NeuroLogic A*esque (Lu et al. 2022): greedy rollouts that estimate a missing phrase's chance."""

import torch
from torch import Tensor

from neurologic_ltl.decoding.engine import CompiledConstraints, ConstraintState
from steertext_shared.decoding.state import DecoderState


def score_rollouts(
    constraints: CompiledConstraints,
    model_state: DecoderState,
    model_rows: Tensor,
    max_depth: int,
    children: ConstraintState,
    parent_rows: Tensor,
    needs_rollout: Tensor,
) -> Tensor:
    """Return, for each of `children`, the highest log-probability of a phrase token in its rollout.

    It is 0 for one without a rollout or a phrase. `model_rows` maps slots to rows of `model_state`.
    """
    phrase_tokens, is_used = constraints.list_phrase_tokens(children)
    rows = (needs_rollout & is_used.any(1) & (children.remaining_tokens > 0)).nonzero()[:, 0]
    scores = torch.zeros(len(needs_rollout), device=rows.device).index_fill_(0, rows, -1e3)
    parents = model_rows[parent_rows[rows]]
    tokens = children.tokens[rows]
    model_state = model_state.fork()
    for depth in range(1, max_depth + 1):
        if not len(rows):
            break
        model_state.advance(parents.tolist(), tokens.tolist())
        log_probs = model_state.log_probs
        phrase_log_probs = log_probs.gather(1, phrase_tokens[rows].to(log_probs.device)).to(
            rows.device
        )
        best = phrase_log_probs.masked_fill(~is_used[rows], -torch.inf).amax(1)
        scores[rows] = torch.maximum(scores[rows], best)
        parents = (children.remaining_tokens[rows] > depth).nonzero()[:, 0]
        tokens = log_probs.argmax(1).to(rows.device)[parents]
        rows = rows[parents]
    return scores
