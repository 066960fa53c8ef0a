"""Creates the models that no package ships.

Each is trained for one update. Its quality is irrelevant, since output lengths are fixed.
"""

import promptgating
import xnlg
from harness.constants import FLAN_T5
from harness.timing import RunConfig


def create_source_plugin(config: RunConfig) -> None:
    """Write a German-to-English plugin for flan-t5-small to `config.source_plugin_path`."""
    if config.source_plugin_path.exists():
        return
    examples = [promptgating.Example("A dog runs.", {"source": "Ein Hund rennt."})]
    promptgating.train(
        examples,
        config.source_plugin_path,
        promptgating.PluginConfig(
            aspect="source", model=FLAN_T5, text="translate German to English: {}"
        ),
        validation=examples,
        schedule=promptgating.Schedule(steps=1, batch_size=1, device=config.device),
    )


def create_xnlg_model(config: RunConfig) -> None:
    """Write an en-fr model of the default architecture to `config.xnlg_directory`."""
    if config.xnlg_directory.exists():
        return
    prepared_directory = config.temporary_directory / "xnlg-data"
    initial_directory = config.temporary_directory / "xnlg-init"
    corpus_path = config.data_directory / "xnlg/parallel/train.en-fr.jsonl.gz"
    corpora = xnlg.Corpora(input=(corpus_path,), limit=20_000)
    xnlg.prepare("parallel", "en-fr", corpora, prepared_directory)
    xnlg.init(prepared_directory, initial_directory)
    xnlg.pretrain_decoder(
        initial_directory,
        prepared_directory,
        config.xnlg_directory,
        xnlg.Pretraining(directions=("en-fr",)),
        schedule=xnlg.Schedule(steps=1, batch_size=1, validation_size=1, device=config.device),
    )
