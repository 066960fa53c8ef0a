"""Restaurant reviews from the Yelp Open Dataset, labelled and balanced."""

import random
import re
from collections import Counter
from itertools import product
from pathlib import Path

from promptgating.data.examples import Example
from steertext_shared.errors import InputError, check_range
from steertext_shared.io.records import ReadOptions, Schema, read_records

_SCHEMA = Schema(reports_ignored_keys=False)
_SENTIMENTS = {1: "negative", 2: "negative", 4: "positive", 5: "positive"}
_CUISINES = {
    "american": {"american (new)", "american (traditional)"},
    "asian": set(
        "asian fusion,chinese,dim sum,japanese,korean,sushi bars,thai,vietnamese".split(",")
    ),
    "mexican": {"mexican", "tex-mex"},
}


def sample_reviews(
    directory: Path,
    *,
    size: int,
    max_words: int,
    seed: int,
    skip_counts: Counter[str],
    encoding: str = "utf-8",
) -> list[list[Example]]:
    """Return equally many distinct reviews, at most `size`, for each sentiment and cuisine.

    Reservoir sampling reads the reviews once, and keeps only the sample in memory.
    """
    check_range("max_words", max_words, 1)
    options = ReadOptions(encoding=encoding)
    cuisines = _read_cuisines(_find_file(directory, "business"), options)
    rng = random.Random(seed)
    reservoirs = {labels: list[str]() for labels in product(("negative", "positive"), _CUISINES)}
    review_counts: Counter[tuple[str, str]] = Counter()
    seen_hashes: set[int] = set()
    for record in read_records(_find_file(directory, "review"), _SCHEMA, options):
        review = record.fields
        try:
            cuisine = cuisines.get(review["business_id"])
            words = review["text"].split()
            sentiment = _SENTIMENTS.get(int(review["stars"]))
        except KeyError, TypeError, ValueError, AttributeError:
            raise record.build_error("expected a review with business_id, stars and text") from None
        text = " ".join(words)
        if not cuisine:
            skip_counts["reviews of no single cuisine left out"] += 1
        elif not sentiment:
            skip_counts["reviews with 3 stars left out"] += 1
        elif not 0 < len(words) <= max_words or hash(text) in seen_hashes:
            skip_counts["reviews that are repeated, empty or over --max-words left out"] += 1
        else:
            seen_hashes.add(hash(text))
            reservoir = reservoirs[sentiment, cuisine]
            review_counts[sentiment, cuisine] += 1
            if len(reservoir) < size:
                reservoir.append(text)
            elif (index := rng.randrange(review_counts[sentiment, cuisine])) < size:
                reservoir[index] = text
    group_size = min(map(len, reservoirs.values()))
    return [
        [
            Example(text, {"sentiment": sentiment, "cuisine": cuisine})
            for text in rng.sample(reservoir, group_size)
        ]
        for (sentiment, cuisine), reservoir in reservoirs.items()
    ]


def _find_file(directory: Path, kind: str) -> Path:
    pattern = re.compile(rf"(yelp_academic_dataset_)?{kind}\.jsonl?(\.gz)?", re.IGNORECASE)
    paths = [path for path in sorted(directory.glob("*")) if pattern.fullmatch(path.name)]
    if len(paths) != 1:
        raise InputError(
            f"{directory} must have one yelp_academic_dataset_{kind}.json; "
            "unpack the data set there"
        )
    return paths[0]


def _read_cuisines(path: Path, options: ReadOptions) -> dict[str, str]:
    """Map `business_id` to cuisine, for the businesses that have exactly one."""
    cuisines = {}
    for record in read_records(path, _SCHEMA, options):
        business = record.fields
        if not isinstance(business.get("business_id"), str):
            raise record.build_error("expected a business with business_id and categories")
        categories = business.get("categories") or []
        if not isinstance(categories, list):
            categories = str(categories).split(",")
        names = {str(category).strip().lower() for category in categories}
        matches = [cuisine for cuisine, synonyms in _CUISINES.items() if synonyms & names]
        if len(matches) == 1:
            cuisines[business["business_id"]] = matches[0]
    return cuisines
