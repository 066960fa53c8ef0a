"""A lower bound for data preparation: parsing and writing JSON Lines, with no validation."""

import json
from tempfile import TemporaryFile

from harness.timing import Row, RunConfig, Workload


def load_pair_copying(config: RunConfig) -> Workload:
    def write_pairs(rows: list[Row]) -> None:
        with TemporaryFile("w", encoding="utf-8", dir=config.temporary_directory) as file:
            for row in rows:
                print(json.dumps({"en": row["en"], "fr": row["fr"]}, ensure_ascii=False), file=file)

    return write_pairs
