"""Time the features of the five packages beside their peers, and print a Markdown table.

docs/speed.md describes the method and the data directory. Run it on an idle Linux machine.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import cyclopts

from harness.constants import SMOLLM
from harness.features import FEATURES, Feature, Interface
from harness.processes import Comparison, compare_feature, run_in_subprocess
from harness.timing import Measurement, RunConfig

COLUMNS = ("Feature", "Interface", "Inputs", "Peer", "Our time", "Peer's time", "Ratio")


def select_features(patterns: Sequence[str]) -> Iterator[tuple[Feature, Sequence[Interface]]]:
    """Yield each feature to measure with its interfaces: all of them if a pattern names it."""
    names = [feature.name for feature in FEATURES]
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise SystemExit(f"no feature matches {pattern!r}; use {', '.join(names)}")
    for feature in FEATURES:
        if not patterns:
            yield feature, feature.default_interfaces
        elif any(fnmatch(feature.name, pattern) for pattern in patterns):
            yield feature, feature.interfaces


def format_measurement(measurement: Measurement, *, memory: bool) -> str:
    details = [f"{name} {value:.1f}" for name, value in measurement.scores.items()]
    if memory and measurement.peak_gibibytes:
        details.append(f"{measurement.peak_gibibytes:.2f} GiB")
    suffix = f" ({', '.join(details)})" if details else ""
    return f"{measurement.seconds:.2f} s{suffix}"


def format_cells(feature: Feature, comparison: Comparison, *, memory: bool) -> list[str]:
    ours = comparison.ours
    peer = comparison.peer
    return [
        f"`{feature.name}`",
        "Python" if comparison.interface == "python" else "command",
        f"{comparison.input_count:,}",
        feature.peer_name,
        format_measurement(ours, memory=memory),
        format_measurement(peer, memory=memory) if peer else "",
        f"{peer.seconds / ours.seconds:.2f}x" if peer else "",
    ]


def print_row(cells: Sequence[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def main(
    data_directory: cyclopts.types.ExistingDirectory,
    /,
    *features: str,
    interface: Interface | None = None,
    scale: tuple[cyclopts.types.PositiveFloat, ...] = (1.0,),
    repeats: cyclopts.types.PositiveInt = 1,
    memory: bool = False,
    device: str = "cpu",
    precision: Literal["fp32", "bf16", "fp16", "int8"] = "fp32",
    neurologic_model: str = SMOLLM,
) -> None:
    """Print one row for each feature and interface. A ratio is the peer's time divided by ours.

    Parameters
    ----------
    data_directory
        The public data sets, laid out as in docs/speed.md.
    features
        Feature names or glob patterns, such as ilm-infill or 'lewis-*'. '*' selects all. Without
        any, a selection that takes under ten minutes on two CPU cores.
    interface
        Measure only this interface.
    scale
        Multiplies the input counts. Repeat the option to measure several sizes.
    repeats
        Report the fastest of this many Python calls. Use at least 2 on a GPU.
    memory
        Add the peak resident memory of each command and its peer.
    device
        The device of both sides: cpu, cuda or mps.
    precision
        The precision of both sides. transformers uses fp32 in place of int8.
    neurologic_model
        The model of the neurologic features that generate.
    """
    selected_features = list(select_features(features))
    with TemporaryDirectory() as temporary_directory:
        config = RunConfig(
            data_directory=data_directory.resolve(),
            temporary_directory=Path(temporary_directory),
            device=device,
            precision=precision,
            repeats=repeats,
            neurologic_model=neurologic_model,
        )
        print(run_in_subprocess("harness.environment:describe_environment", config), end="\n\n")
        print_row(COLUMNS)
        print_row(["---", "---", "--:", "---", "--:", "--:", "--:"])
        for feature, interfaces in selected_features:
            interfaces = [name for name in interfaces if interface in (None, name)]
            for factor in scale if interfaces else ():
                input_count = max(1, round(factor * feature.input_count))
                for comparison in compare_feature(feature, interfaces, input_count, config):
                    print_row(format_cells(feature, comparison, memory=memory))


if __name__ == "__main__":
    cyclopts.run(main)
