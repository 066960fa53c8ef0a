"""The server's limits. This module imports neither torch nor FastAPI."""

from dataclasses import dataclass
from ipaddress import ip_address

from neurologic_ltl.logic.formula import Comparison, Formula, Phrase, iterate_phrases
from neurologic_ltl.logic.parser import parse_constraint
from steertext_shared.errors import InputError, check_range

API_KEY_VARIABLE = "NEUROLOGIC_API_KEY"
MAX_BODY_BYTES = 1 << 20
MAX_CONSTRAINT_CHARACTERS = 10_000
MAX_COUNTED_CHARACTERS = 20_000
"""The sum, over each `count()`, of its phrases' length times the number it is compared with."""
MAX_MESSAGES = 2048
MAX_STOP_STRINGS = 4
MAX_STOP_CHARACTERS = 100
MAX_TOP_K = 200


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    batch_size: int = 32
    """Maximum number of choices that are generated at a time."""
    max_queue: int = 64
    """Maximum number of requests that wait to start. Further ones get status 429."""
    max_context: int = 8192
    """Maximum tokens in a prompt and its completion. The model's context window also applies."""
    constraint_timeout: float = 5.0
    """CPU seconds for a request's constraint. Each generated token adds a hundredth of this."""
    thinking: bool = False
    """Turn reasoning on, in a chat template that has enable_thinking, such as Qwen3's."""

    def __post_init__(self) -> None:
        check_range("batch_size", self.batch_size, 1)
        check_range("max_queue", self.max_queue, 1)
        check_range("max_context", self.max_context, 2)
        check_range("constraint_timeout", self.constraint_timeout, 0.1)


def parse_limited_constraint(constraint: object) -> Formula:
    """Parse a client's constraint. Raise `InputError` if it exceeds a limit on its size."""
    if (length := len(str(constraint))) > MAX_CONSTRAINT_CHARACTERS:
        raise InputError(
            f"a constraint may have {MAX_CONSTRAINT_CHARACTERS} characters, not {length}"
        )
    formula = parse_constraint(constraint)
    if (size := _count_repeated_characters(formula)) > MAX_COUNTED_CHARACTERS:
        raise InputError(
            f"too complex: the lengths of the phrases in count(), times their counts, may "
            f"sum to {MAX_COUNTED_CHARACTERS}, not {size}; lower the counts"
        )
    return formula


def _count_repeated_characters(formula: Formula) -> int:
    """A count's DFA is proportional to this. NumPy builds it in calls that are not preemptible."""
    if isinstance(formula, Phrase):
        return 0
    if isinstance(formula, Comparison):
        return formula.value * sum(len(phrase.text) for phrase in iterate_phrases(formula))
    return sum(map(_count_repeated_characters, formula.operands))


def is_loopback(host: str) -> bool:
    """No name is resolved, since a foreign name can be made to resolve to a loopback address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
