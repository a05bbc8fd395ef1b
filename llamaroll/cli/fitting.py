"""Keeps a model that is too large for the cards from failing on a GPU that the user never asked for."""

from dataclasses import replace
from pathlib import Path

import click

from llamaroll.build import nvidia
from llamaroll.build.choice import Choice
from llamaroll.models import header

_FOR_WEIGHTS = 0.75
"""The rest of the cards' memory is left for contexts, and for whatever else is using it."""


def within_memory(choice: Choice, model: Path, *, quietly: bool = False) -> Choice:
    """Returns the choice with as many layers on the cards as fit, unless it has a number already."""
    if choice.backend != "cuda" or choice.gpu_layers is not None:
        return choice
    room = _FOR_WEIGHTS * sum(card.memory for card in nvidia.visible_cards())
    size = sum(path.stat().st_size for path in header.files_of(model))
    if not room or size <= room:
        return choice
    layers = int(header.layers_of(model) * room / size)
    if not quietly:
        click.echo(
            f"Offloading {layers} layers, for the GPU's memory. For another number, pass --gpu-layers.", err=True
        )
    return replace(choice, gpu_layers=layers)
