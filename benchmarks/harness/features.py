"""The table of features. Workloads are named as `module:function`, so this imports no torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from harness import inputs
from harness.constants import DEFAULT_SHAPE, TRAINING_BATCH_SIZE, TRANSLATION_TOKEN_COUNT
from harness.timing import Row

Interface = Literal["python", "command"]


@dataclass(frozen=True, kw_only=True)
class Feature:
    name: str
    input_count: int
    """At scale 1."""
    build_rows: Callable[[Path, int], Iterable[Row]]
    our_loader: str | None = None
    """Returns our workload for the Python interface."""
    command: str | None = None
    """Our command line for the same work. `processes.run_command` fills in the placeholders."""
    peer_name: str = "none"
    peer_loader: str | None = None
    peer_precision: str | None = None
    """Overrides the run's precision for a peer in Python."""
    setup: str | None = None
    """Creates a model that both sides need. It is not timed."""
    scorer: str | None = None
    """Computes quality scores from either side's results."""
    min_repeats: int = 1
    """For a workload so short that lazy imports would dominate its first call."""
    default_interfaces: tuple[Interface, ...] = ()
    """The interfaces that the default run measures."""

    @property
    def interfaces(self) -> list[Interface]:
        entry_points = {"python": self.our_loader, "command": self.command}
        return [interface for interface, entry_point in entry_points.items() if entry_point]


def format_length_flags(token_count: int) -> str:
    return f"--min-new-tokens {token_count} --max-new-tokens {token_count}"


INPUT = "--input {config.input_path}"
HYPOTHESES = "--hypotheses {config.input_path}"
REFERENCES = "--references {config.input_path}"
HARDWARE = "--device {config.device} --precision {config.precision}"
TRANSLATION_LENGTH = format_length_flags(TRANSLATION_TOKEN_COUNT)

GENERATION_FEATURES = [
    Feature(
        name="neurologic-generate",
        input_count=6,
        build_rows=inputs.build_constrained_rows,
        our_loader="harness.workloads:load_neurologic",
        command=f"neurologic generate {INPUT} {HARDWARE} --beam-size {DEFAULT_SHAPE.beam_size} "
        "--model {config.neurologic_model} " + format_length_flags(DEFAULT_SHAPE.token_count),
        peer_name="`generate`, unconstrained",
        peer_loader="harness.peers.beam_search:load_beam_search",
        default_interfaces=("python", "command"),
    ),
    Feature(
        name="neurologic-batch",
        input_count=8,
        build_rows=inputs.build_commongen_rows,
        our_loader="harness.workloads:load_neurologic_batch",
        peer_name="`generate`, unconstrained",
        peer_loader="harness.peers.beam_search:load_batch_beam_search",
    ),
    Feature(
        name="neurologic-ctranslate2",
        input_count=32,
        build_rows=inputs.build_constrained_rows,
        our_loader="harness.workloads:load_neurologic",
        peer_name="CTranslate2, unconstrained",
        peer_loader="harness.peers.ctranslate:load_beam_search",
    ),
    Feature(
        name="ilm-infill",
        input_count=3,
        build_rows=inputs.build_blank_rows,
        our_loader="harness.workloads:load_ilm_infill",
        command=f"ilm infill --model starter {INPUT} {HARDWARE}",
        peer_name="`generate`, sampling only",
        peer_loader="harness.peers.infilling:load_fill_sampling",
        default_interfaces=("python", "command"),
    ),
    Feature(
        name="lewis-transfer",
        input_count=3,
        build_rows=inputs.build_review_rows,
        our_loader="harness.workloads:load_lewis_transfer",
        command=f"lewis transfer {INPUT} {HARDWARE}",
        peer_name="the same pipeline on `generate`",
        peer_loader="harness.peers.style_transfer:load_transfer",
        default_interfaces=("python", "command"),
    ),
    Feature(
        name="promptgating-generate",
        input_count=24,
        build_rows=inputs.build_plugin_rows,
        our_loader="harness.workloads:load_promptgating_generate",
        command=f"promptgating generate {INPUT} {HARDWARE}",
        peer_name="`generate` with the plugins",
        peer_loader="harness.peers.plugins:load_plugin_sampling",
        default_interfaces=("python", "command"),
    ),
    Feature(
        name="promptgating-translate",
        input_count=16,
        build_rows=partial(inputs.build_caption_rows, language="de"),
        our_loader="harness.workloads:load_promptgating_translate",
        command=f"promptgating translate {INPUT} {HARDWARE} {TRANSLATION_LENGTH} "
        "--library {config.source_plugin_path}",
        peer_name="`generate` with the plugin",
        peer_loader="harness.peers.plugins:load_plugin_translation",
        setup="harness.models:create_source_plugin",
        default_interfaces=("python", "command"),
    ),
    Feature(
        name="xnlg-generate",
        input_count=32,
        build_rows=partial(inputs.build_caption_rows, language="en"),
        our_loader="harness.workloads:load_xnlg_generate",
        command=f"xnlg generate {INPUT} {HARDWARE} {TRANSLATION_LENGTH} --direction en-fr "
        "--model {config.xnlg_directory}",
        peer_name="`generate`",
        peer_loader="harness.peers.cross_lingual:load_beam_search",
        setup="harness.models:create_xnlg_model",
        default_interfaces=("python", "command"),
    ),
]

SCORING_FEATURES = [
    Feature(
        name="neurologic-evaluate",
        input_count=1000,
        build_rows=inputs.build_concept_rows,
        command=f"neurologic evaluate {HYPOTHESES} {REFERENCES}",
        peer_name="sacreBLEU, rouge-score",
        peer_loader="harness.peers.overlap:load_concept_scoring",
        default_interfaces=("command",),
    ),
    Feature(
        name="ilm-evaluate",
        input_count=24,
        build_rows=inputs.build_masked_rows,
        our_loader="harness.workloads:load_ilm_evaluate",
        command=f"ilm evaluate {INPUT} {HARDWARE}",
        peer_name="the model's own loss",
        peer_loader="harness.peers.infilling:load_loss_scoring",
        default_interfaces=("python",),
    ),
    Feature(
        name="lewis-classify",
        input_count=48,
        build_rows=inputs.build_text_rows,
        our_loader="harness.workloads:load_lewis_classify",
        command=f"lewis classify {INPUT} {HARDWARE}",
        peer_name="`pipeline`",
        peer_loader="harness.peers.style_transfer:load_classification",
        default_interfaces=("python",),
    ),
    Feature(
        name="lewis-evaluate",
        input_count=200,
        build_rows=inputs.build_scored_rows,
        our_loader="harness.workloads:load_lewis_evaluate",
        peer_name="`pipeline`, sacreBLEU, GPT-2's loss",
        peer_loader="harness.peers.style_transfer:load_transfer_scoring",
    ),
    Feature(
        name="xnlg-evaluate",
        input_count=500,
        build_rows=inputs.build_scored_rows,
        our_loader="harness.workloads:load_xnlg_evaluate",
        command=f"xnlg evaluate {HYPOTHESES} {REFERENCES} --lang en",
        peer_name="sacreBLEU, rouge-score, lingua",
        peer_loader="harness.peers.overlap:load_multilingual_scoring",
        min_repeats=2,
        default_interfaces=("python", "command"),
    ),
]

PREPARATION_FEATURES = [
    Feature(
        name="neurologic-convert",
        input_count=1000,
        build_rows=partial(
            inputs.stream_file_rows, relative_path="neurologic_ltl/recipes/scraped.jsonl.gz"
        ),
        command="neurologic convert recipes {config.input_path} --constraint-type until "
        "--output {output}",
    ),
    Feature(
        name="ilm-examples",
        input_count=1000,
        build_rows=inputs.build_story_rows,
        command=f"ilm examples {INPUT} --output {{output}}",
    ),
    Feature(
        name="promptgating-prepare",
        input_count=1000,
        build_rows=partial(
            inputs.stream_file_rows, relative_path="promptgating/yelp/train.jsonl.gz"
        ),
        command=f"promptgating prepare {INPUT} --detokenise --sentences --tense --keywords "
        "--output {output}",
    ),
    Feature(
        name="xnlg-prepare",
        input_count=50_000,
        build_rows=partial(
            inputs.stream_file_rows, relative_path="xnlg/parallel/train.en-fr.jsonl.gz"
        ),
        command=f"xnlg prepare parallel {INPUT} --lang en-fr --output {{output}}",
        peer_name="`json`, without validation",
        peer_loader="harness.peers.preparation:load_pair_copying",
        default_interfaces=("command",),
    ),
]

TRAINING_FEATURES = [
    Feature(
        name="neurologic-finetune",
        input_count=64,
        build_rows=inputs.build_continuation_rows,
        command=f"neurologic finetune {INPUT} {HARDWARE} --batch-size {TRAINING_BATCH_SIZE} "
        "--validation {config.validation_path} --output {output}",
        peer_name="`Trainer`",
        peer_loader="harness.peers.training:load_continuation_training",
    ),
    Feature(
        name="ilm-train",
        input_count=16,
        build_rows=inputs.build_masked_rows,
        our_loader="harness.workloads:load_ilm_train",
        peer_name="`Trainer`",
        peer_loader="harness.peers.training:load_infilling_training",
        default_interfaces=("python",),
    ),
]

PRECISION_FEATURES = [
    Feature(
        name=f"{package}-precision",
        input_count=input_count,
        build_rows=build_rows,
        our_loader=f"harness.workloads:{loader}",
        peer_name="ours in fp32",
        peer_loader=f"harness.workloads:{loader}",
        peer_precision="fp32",
        scorer=f"harness.quality:score_{package}",
    )
    for package, input_count, build_rows, loader in [
        ("neurologic", 32, inputs.build_constrained_rows, "load_neurologic"),
        ("ilm", 20, inputs.build_blank_rows, "load_ilm_infill"),
        ("lewis", 32, inputs.build_review_rows, "load_lewis_transfer"),
        ("promptgating", 320, inputs.build_plugin_rows, "load_promptgating_generate"),
    ]
]

FEATURES = [
    *GENERATION_FEATURES,
    *SCORING_FEATURES,
    *PREPARATION_FEATURES,
    *TRAINING_FEATURES,
    *PRECISION_FEATURES,
]
