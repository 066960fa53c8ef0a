"""Builds requests. This is the only link between a task's prompt format and the decoder."""

from dataclasses import replace

from neurologic_ltl.config import SearchConfig
from neurologic_ltl.data import recipes
from neurologic_ltl.data.glossary import Glossary
from neurologic_ltl.data.messages import Conversation, parse_messages
from neurologic_ltl.logic.formula import Formula
from neurologic_ltl.types import Message, Request, TermOccurrence
from steertext_shared.errors import InputError, check_text
from steertext_shared.io.files import Line

VISIBLE_SPECIAL_TOKENS = (recipes.STEP_SEPARATOR,)
"""The special tokens that are decoded as text. All others are omitted from a result."""
TEXT_PLACEHOLDER = "{text}"
# Names and terms recur in a translation, and each of them can be several tokens long.
_TRANSLATION_NGRAM_SIZE = 8


def build_request(
    prompt: str | Conversation,
    constraint: Formula,
    config: SearchConfig,
    line: Line | None = None,
    index: int = 0,
    *,
    system: str | None = None,
    template: str | None = None,
    glossary: Glossary | None = None,
) -> Request:
    """`template` and `glossary` apply to `prompt`, or to the content of its last message.

    A prompt in the recipe format gets that format's stop string and token budget.
    """
    messages = () if isinstance(prompt, str) else parse_messages(prompt)
    source = prompt if isinstance(prompt, str) else messages[-1].content
    if system is not None:
        if any(message.role == "system" for message in messages):
            raise InputError("system is set, and messages has a system message; keep one of them")
        messages = parse_messages(
            [Message("system", system), *(messages or [Message("user", source)])]
        )
    prefix, suffix = split_template(template)
    request = Request(source, constraint, config, line, index=index, messages=messages)
    request = request.replace_text(prefix + source + suffix)
    if glossary is not None:
        if config.include_prompt:
            raise InputError("a glossary applies to the new text alone; remove include_prompt")
        check_text(source)
        occurrences = tuple(
            TermOccurrence(term, len(prefix) + start, len(prefix) + end)
            for term, start, end in glossary.find_terms(source)
        )
        request = replace(request, source_terms=occurrences)
    if request.is_translation and config.no_repeat_ngram_size is None:
        config = replace(config, no_repeat_ngram_size=_TRANSLATION_NGRAM_SIZE)
        request = replace(request, config=config)
    if messages or not recipes.is_recipe_prompt(request.text):
        return request
    return replace(
        request, extra_stop_strings=(recipes.STEPS_END,), default_token_budget=recipes.TOKEN_BUDGET
    )


def split_template(template: str | None) -> tuple[str, str]:
    """Return the text before and after `{text}`. Other braces are ordinary characters."""
    if template is None:
        return "", ""
    if (count := template.count(TEXT_PLACEHOLDER)) != 1:
        raise InputError(
            f"template must contain {TEXT_PLACEHOLDER} once, not {count} times; "
            f'an example is "Summarize: {TEXT_PLACEHOLDER}"'
        )
    prefix, _, suffix = template.partition(TEXT_PLACEHOLDER)
    return prefix, suffix
