"""A random LoRA adapter for a model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from llamaroll import _files, _places
from llamaroll.models.architectures import Keys

_RANK = 4


def adapter(path: Path, seed: int = 1, invocation: Sequence[int] = ()) -> Path:
    """The path of a cached random LoRA adapter for the model at `path`.

    At a scale of 1 it adds to each matrix of every layer a change of half that matrix's size. It leaves the output
    matrix alone, so the logits move only through the layers and the states that they keep. With `invocation`,
    it is an activated LoRA, which applies from the last place where a prompt has those tokens.
    """
    key = _files.digest([_files.sha256(Path(__file__)), seed, invocation, str(path), path.stat().st_mtime_ns])
    result = _places.model(f"adapters/{key}.gguf")
    if not result.exists():
        import gguf  # a warm check does without it

        from llamaroll.models import writer

        reader, generator, tensors = gguf.GGUFReader(path), np.random.default_rng(seed), []
        architecture = reader.fields["general.architecture"].contents()
        for tensor in reader.tensors:
            shape = tuple(map(int, tensor.shape))
            if (
                tensor.name.startswith("blk.")
                and len(shape) == 2
                and writer.is_matrix(architecture, tensor.name, shape)
            ):
                down = generator.standard_normal((_RANK, shape[0]), np.float32) * shape[0] ** -0.5
                up = generator.standard_normal((shape[1], _RANK), np.float32) * 0.5 * _RANK**-0.5
                tensors += [(f"{tensor.name}.lora_a", down), (f"{tensor.name}.lora_b", up)]
        keys: Keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(_RANK)}
        if invocation:
            keys["adapter.alora.invocation_tokens"] = list(invocation)
        writer.write(result, architecture, keys, tensors)
    return result
