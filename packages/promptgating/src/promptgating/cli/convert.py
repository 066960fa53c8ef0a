"""The command `import-checkpoint`."""

from pathlib import Path

from promptgating.config import PluginConfig
from promptgating.plugins.serialization import check_output_path, save_plugins
from steertext_shared.cli.console import print_warning
from steertext_shared.cli.options import Switch
from steertext_shared.errors import InputError


def import_checkpoint(
    checkpoint: Path,
    /,
    *,
    output: Path,
    aspect: str,
    value: str | None = None,
    text: str | None = None,
    slot: int = 0,
    model: str = "facebook/bart-large",
    pre_encoder: Switch = False,
    language: str | None = None,
    source_language: str = "de_DE",
    target_language: str = "en_XX",
    shared_segment: int | None = None,
    overwrite: Switch = False,
) -> None:
    """Import one plugin from a model-N.pt of the authors. No code is run from the file.

    Parameters
    ----------
    value
        Omit it for a free-form plugin.
    text
        The constraint sentence that it was trained with, which the file does not store.
    slot
        The plugin's index in the checkpoint.
    model
        The stock backbone that the file contains a copy of.
    pre_encoder
        Also import the slot's pre-encoder. The file has one even if it was never trained.
    language
        For translation: mBART's code for the plugin's text, such as de_DE.
    source_language
        For translation: the code for the source, whose plugin is imported as the base.
    target_language
        For translation: the code for the output language.
    shared_segment
        Combine as the authors' code does: all texts get the segment vector of the plugin for
        which this number is lowest.
    """
    check_output_path(output, overwrite=overwrite)
    if value and text is None:
        raise InputError('give its training sentence, such as --text "This is a positive review."')
    config = PluginConfig(
        aspect=aspect,
        value=value,
        name=output.stem,
        text=text,
        model=model,
        pre_encoder=int(pre_encoder),
        language=language,
        target_language=target_language,
    )
    from promptgating.conversion import import_checkpoint

    plugins = import_checkpoint(
        checkpoint,
        config,
        slot=slot,
        source_language=source_language,
        shared_segment=shared_segment,
    )
    save_plugins(plugins, output, overwrite=overwrite)
    print_warning(f"saved {output}")
