"""The constraint engine, which beam search, sampling and the logits processor all drive.

- `compiler`: from formulas to `CompiledConstraints`.
- `token_tables`, `leaf_tables`, `tables`: the tensors of a vocabulary, a leaf and a batch.
- `options`, `string_filter`: those of the phrases' forms, and of stop and ban strings.
- `state`, `transition`, `planning`: a row's state, its successor for a token, and its plan's cost.
- `steering`, `closing`: the candidate tokens of a row, and their biases.
- `constraints`: the public interface.
"""

from neurologic_ltl.decoding.engine.compiler import ConstraintCompiler, ConstraintSpec
from neurologic_ltl.decoding.engine.constraints import CompiledConstraints
from neurologic_ltl.decoding.engine.state import ConstraintState
from neurologic_ltl.decoding.engine.steering import Candidates, Proposal

__all__ = [
    "Candidates",
    "CompiledConstraints",
    "ConstraintCompiler",
    "ConstraintSpec",
    "ConstraintState",
    "Proposal",
]
