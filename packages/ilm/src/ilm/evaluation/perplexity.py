"""The paper's perplexities: teacher-forced, and pooled over the tokens of a whole set."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

import torch
from transformers import PreTrainedTokenizerBase

from ilm.config import (
    DEFAULT_LANGUAGE,
    MIXTURE_SETTINGS,
    Granularity,
    MaskConfig,
    check_choice,
    check_unset,
)
from ilm.data.examples import Example, InvalidMaskError, has_unmasked_documents, validate_examples
from ilm.data.masking import MaskSampler, load_mask
from ilm.mask.custom import PUNCTUATION_TYPES
from ilm.mask.hierarchical import GRANULARITIES, MaskOne
from ilm.modeling.layout import Role
from ilm.modeling.tokenization import align_spans, encode_text
from ilm.pipeline import Infiller
from steertext_shared.decoding.language_model import LanguageModel
from steertext_shared.errors import InputError, check_range
from steertext_shared.hardware.numerics import compute_perplexity
from steertext_shared.io.formatting import format_counts
from steertext_shared.metrics.scores import Scores
from steertext_shared.models.features import (
    Features,
    build_causal_features,
    collate_features,
    compute_label_losses,
)

_PAPER_CONTEXT_WINDOW = 1024
_MASKS_BY_TYPES = {PUNCTUATION_TYPES: "punctuation", frozenset(["proper_noun"]): "proper-noun"}


def evaluate(
    infiller: Infiller,
    examples: Sequence[Example | str],
    granularity: Granularity = "mixture",
    *,
    masking: MaskConfig | None = None,
    context: bool = False,
    per_token_of: PreTrainedTokenizerBase | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Scores:
    """Score one mask of each document: one span of `granularity`, or `masking`'s mixture.

    Examples that have spans are scored unchanged. The result has these keys besides `count`:

    - `perplexity`: of the masked text alone, which is the paper's metric.
    - `with_end`: also includes the token after each span.
    - `context`: of the text around the blanks, if `context` is true and the task has such text.
    - `tokens`: the masked tokens, counted with the tokenizer `per_token_of` if given.
    - `relative_length`: the length of the task's sequences divided by that of their documents.
    - `notes`: the number of split documents and of dropped examples, by reason.
    """
    check_choice("granularity", granularity, get_args(Granularity))
    check_range("batch_size", batch_size, 1)
    documents = list(validate_examples(examples))
    masking = masking or MaskConfig()
    masking.check_used(has_documents=has_unmasked_documents(documents))
    language = masking.lang or infiller.record.lang
    masking = replace(masking, verse=masking.verse or infiller.record.verse, lang=language)
    sampler = _build_sampler(documents, granularity, masking, infiller.record.markers.blanks)
    max_length = infiller.model.context_window or 4 * _PAPER_CONTEXT_WINDOW
    layout = replace(infiller.layout, max_length=max_length, language=language)
    skip_counts: Counter[str] = Counter()
    # Only lmall needs pieces this short, but all tasks must be scored on the same pieces.
    max_tokens = min(max_length, _PAPER_CONTEXT_WINDOW) * 7 // 16
    pieces, _ = layout.split_documents(documents, skip_counts, max_tokens)

    unscored_roles = (Role.COPIED,) if context else (Role.COPIED, Role.CONTEXT)
    check_alignment = partial(_check_alignment, layout.tokenizer)
    rows = []
    token_counts: Counter[str] = Counter()
    for piece in pieces:
        try:
            if sampler and piece.spans is None:
                piece = sampler.sample_example(piece, seed, check_alignment)
            token_ids, roles = layout.encode_example(piece)
        except InvalidMaskError as error:
            skip_counts[error.counter_key] += 1
            continue
        parts = [0 if role in unscored_roles else int(role) for role in roles]
        rows.append(build_causal_features(token_ids, parts))
        token_counts["sequence"] += len(token_ids)
        token_counts["document"] += len(encode_text(layout.tokenizer, piece.text))
        token_counts["masked"] += (
            _count_masked_tokens(per_token_of, piece) if per_token_of else roles.count(Role.MASKED)
        )
    if not (masked_count := token_counts["masked"]):
        raise InputError(
            f"the documents have no {granularity} span to score ({format_counts(skip_counts)})"
        )

    losses = _sum_losses(
        infiller.model, [row for row in rows if any(row["parts"])], batch_size or 8
    )
    label_counts = Counter(part for row in rows for part in row["parts"])
    loss_with_end = losses[Role.MASKED] + losses[Role.SPAN_END]
    count_with_end = masked_count + label_counts[Role.SPAN_END]
    scores = Scores(len(rows))
    scores.add_metric("perplexity", compute_perplexity(losses[Role.MASKED], masked_count))
    scores.add_metric("with_end", compute_perplexity(loss_with_end, count_with_end))
    scores.add_metric("context", None)
    if context_count := label_counts[Role.CONTEXT]:
        scores.add_metric("context", compute_perplexity(losses[Role.CONTEXT], context_count))
    scores.add_metric("tokens", masked_count)
    scores.add_metric("relative_length", token_counts["sequence"] / token_counts["document"])
    scores["notes"] = dict(+skip_counts)
    return scores


def _build_sampler(
    documents: list[Example],
    granularity: Granularity,
    masking: MaskConfig,
    blank_types: Collection[str],
) -> MaskSampler | None:
    """For a mixture, the default mask is the built-in one that has the model's `blank_types`."""
    if granularity != "mixture":
        if any(example.spans is not None for example in documents):
            raise InputError("the examples already have spans; leave out --granularity")
        check_unset(masking, MIXTURE_SETTINGS, f"with granularity={granularity!r}")
        mask = MaskOne(granularity, verse=masking.verse, language=masking.lang or DEFAULT_LANGUAGE)
        return MaskSampler(replace(masking, min_spans=1), mask)
    if not has_unmasked_documents(documents):
        return None
    if masking.mask != MaskConfig.mask:
        return MaskSampler(masking)
    if set(blank_types) <= set(GRANULARITIES):
        return MaskSampler(masking, load_mask(masking, blank_types))
    if name := _MASKS_BY_TYPES.get(frozenset(blank_types)):
        return MaskSampler(replace(masking, mask=name))
    raise InputError(
        f"the model was trained on {', '.join(blank_types)}; name its mask with --mask"
    )


def _check_alignment(tokenizer: PreTrainedTokenizerBase, example: Example) -> Example:
    """The check is independent of the task, so that all tasks get the same mask."""
    align_spans(tokenizer, example)
    return example


def _count_masked_tokens(tokenizer: PreTrainedTokenizerBase, example: Example) -> int:
    """Each span is aligned separately, because two may share a token of `tokenizer`."""
    count = 0
    for span in example.spans or ():
        _, (token_span,) = align_spans(tokenizer, example._replace(spans=(span,)))
        count += token_span.end - token_span.start
    return count


def _sum_losses(
    language_model: LanguageModel, rows: list[Features], batch_size: int
) -> list[float]:
    """Return the total negative log-likelihood, indexed by `Role`."""
    model = language_model.module

    def sum_batch(batch: Sequence[Features]) -> list[torch.Tensor]:
        inputs = {key: value.to(model.device) for key, value in collate_features(batch).items()}
        losses = compute_label_losses(model, model.get_output_embeddings(), inputs)
        sums = losses.new_zeros(len(batch), len(Role)).scatter_add(1, inputs["parts"], losses)
        return list(sums.cpu().double())

    lengths = [len(row["input_ids"]) for row in rows]
    row_sums = language_model.map_batches(sum_batch, rows, lengths, batch_size)
    return torch.stack(list(row_sums)).sum(0).tolist()
