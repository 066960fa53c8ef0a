"""NeuroLogic decoding with temporal logic: make any language model use, avoid and order words."""

from typing import TYPE_CHECKING

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data.glossary import Glossary
from neurologic_ltl.logic.clauses import satisfies
from neurologic_ltl.logic.formula import UnsatisfiableError
from neurologic_ltl.logic.matching import Match
from neurologic_ltl.logic.parser import FormulaError, parse
from neurologic_ltl.logic.terms import Term
from neurologic_ltl.types import Result
from steertext_shared.errors import InputError
from steertext_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from neurologic_ltl.decoding.engine import ConstraintCompiler, ConstraintSpec
    from neurologic_ltl.integrations.custom_generate import NeuroLogicSearch
    from neurologic_ltl.integrations.logits_processor import NeuroLogicLogitsProcessor
    from neurologic_ltl.pipeline import NeuroLogic

__all__ = [
    "ConstraintCompiler",
    "ConstraintSpec",
    "FormulaError",
    "Glossary",
    "InputError",
    "Match",
    "NeuroLogic",
    "NeuroLogicLogitsProcessor",
    "NeuroLogicSearch",
    "Result",
    "SearchConfig",
    "Term",
    "UnsatisfiableError",
    "parse",
    "satisfies",
]

_LAZY_MODULES = {
    "ConstraintCompiler": "decoding.engine",
    "ConstraintSpec": "decoding.engine",
    "NeuroLogic": "pipeline",
    "NeuroLogicSearch": "integrations.custom_generate",
    "NeuroLogicLogitsProcessor": "integrations.logits_processor",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
