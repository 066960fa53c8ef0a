"""Compare translation with a glossary to plain beam search: BLEU, and sentences with all terms."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cyclopts

from harness.environment import describe_processor
from neurologic_ltl import Glossary, NeuroLogic, SearchConfig, Term
from neurologic_ltl.data.requests import build_request
from neurologic_ltl.logic.formula import UNCONSTRAINED
from neurologic_ltl.logic.terms import find_renderings
from neurologic_ltl.types import Request
from steertext_shared.io.fingerprints import compute_fingerprint
from steertext_shared.io.formatting import format_json_line
from steertext_shared.metrics.overlap import compute_bleu

TUNING_STRIDE = 3
"""The method was chosen on every third row, from the first. The others are held out."""


def main(
    examples: Path,
    /,
    *,
    output: Path,
    model: str = "google-t5/t5-small",
    template: str = "translate English to German: {text}",
    beam_size: int = 4,
    inflect: bool = True,
) -> None:
    """Print the scores of plain search, of each row's own terms, and of all rows' terms together.

    Parameters
    ----------
    examples
        JSON Lines with text, reference, and terms as pairs of a source and a target.
    output
        A directory for the translations. A later run reuses those of plain search.
    inflect
        The value of each term's `inflect`.
    """
    rows = [json.loads(line) for line in examples.read_text(encoding="utf-8").splitlines()]
    decoder = NeuroLogic.from_pretrained(model, precision="fp32")
    config = SearchConfig(beam_size=beam_size)

    def build_requests(glossaries: Sequence[Glossary]) -> list[Request]:
        return [
            build_request(row["text"], UNCONSTRAINED, config, template=template, glossary=glossary)
            for row, glossary in zip(rows, glossaries, strict=True)
        ]

    # An empty glossary gives plain beam search, with the token budget of a translation.
    plain_requests = build_requests([Glossary([])] * len(rows))
    fingerprint = compute_fingerprint([model, beam_size, [r.text for r in plain_requests]])
    plain_path = output / f"plain-{fingerprint[:12]}.json"
    output.mkdir(parents=True, exist_ok=True)
    if not plain_path.exists():
        plain_path.write_text(json.dumps([r.text for r in decoder.stream(plain_requests)]))
    plain_texts = json.loads(plain_path.read_text())

    row_terms = [[Term(*pair, inflect=inflect) for pair in row["terms"]] for row in rows]
    whole_glossary = Glossary(term for terms in row_terms for term in terms)
    print(f"{model}, beam {beam_size}, {describe_processor()}")
    print("glossary", "rows", "search", "BLEU", "terms", "verbatim", "length", sep="\t")
    repairs: dict[Request, str] = {}
    for name, glossaries in (
        ("row", list(map(Glossary, row_terms))),
        ("whole", [whole_glossary] * len(rows)),
    ):
        requests = build_requests(glossaries)
        pairs = list(zip(requests, plain_texts, strict=True))
        # A translation that has its terms is returned unchanged, so it is not decoded again.
        pending = [r for r, text in pairs if r not in repairs and not has_terms(r, text)]
        repairs.update(zip(pending, (r.text for r in decoder.stream(pending)), strict=True))
        texts = [repairs.get(request, text) for request, text in pairs]
        lines = (
            format_json_line(row | {"plain": plain_text, "glossary": text}) + "\n"
            for row, plain_text, text in zip(rows, plain_texts, texts, strict=True)
        )
        (output / f"{name}{'' if inflect else '-verbatim'}.jsonl").write_text(
            "".join(lines), encoding="utf-8"
        )
        held_out = [index for index in range(len(rows)) if index % TUNING_STRIDE]
        for split, indices in (("all", range(len(rows))), ("held out", held_out)):
            for search, outputs in (("plain", plain_texts), ("glossary", texts)):
                scores = compute_scores([(rows[i], requests[i], outputs[i]) for i in indices])
                print(name, split, search, *(f"{s:.1f}" for s in scores), sep="\t", flush=True)


def has_terms(request: Request, text: str) -> bool:
    return all(find_renderings(term, text) for term in request.terms)


def compute_scores(items: Sequence[tuple[dict[str, Any], Request, str]]) -> list[float]:
    """Return cased BLEU, then percentages: all terms, all of the row's targets verbatim, length.

    Verbatim means as whole words in the same letter case, independently of the glossary's matching.
    The length is in words, relative to the references.
    """
    rows, requests, texts = zip(*items, strict=True)
    references = [row["reference"] for row in rows]
    bleu, _ = compute_bleu(texts, [[text] for text in references], lowercase=False, language="de")
    verbatim_count = sum(
        all(re.search(rf"(?<!\w){re.escape(target)}(?!\w)", text) for _, target in row["terms"])
        for row, text in zip(rows, texts, strict=True)
    )
    return [
        bleu,
        100 * sum(map(has_terms, requests, texts, strict=True)) / len(rows),
        100 * verbatim_count / len(rows),
        100 * len(" ".join(texts).split()) / len(" ".join(references).split()),
    ]


if __name__ == "__main__":
    cyclopts.run(main)
