"""`pillion bundle`."""

import enum
from typing import Annotated

import typer

from pillion import console
from pillion.cli.fork import meant_checkpoint
from pillion.history.reader import History
from pillion.models.bundle import bundle


class Format(enum.StrEnum):
    SAFETENSORS = "safetensors"
    HF = "hf"


def command(
    run: Annotated[str, typer.Argument(help="The run's folder. It is only read.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The model file to write, or for hf a new folder.")],
    at: Annotated[str, typer.Option(help="latest, best, a step, or a checkpoint's name.")] = "latest",
    part: Annotated[
        str | None, typer.Option(help="By default the average if it earned the score, else `model` or `params`.")
    ] = None,
    config_key: Annotated[
        str | None, typer.Option(help="The group of the run's config that is the model's, if it keeps none itself.")
    ] = None,
    format: Annotated[
        Format, typer.Option(help="safetensors, or hf for the from_pretrained of transformers and PEFT.")
    ] = Format.SAFETENSORS,
) -> None:
    """Make a model file from a checkpoint."""
    meant, is_hf = meant_checkpoint(History(run), at), format is Format.HF
    checkpoint, part = bundle(run, output, at=meant, part=part, config_key=config_key, for_hugging_face=is_hf)
    print(console.printable(f"Wrote {output}: the part {part!r} at step {checkpoint.step} ({checkpoint.kind})."))
