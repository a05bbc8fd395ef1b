"""Write llamaroll/models/shapes.json. Run it through scripts/record-shapes."""

import json
import multiprocessing
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from llamaroll.build import builder
from llamaroll.build.options import Options
from llamaroll.build.result import Build
from llamaroll.models import tiny, writer
from llamaroll.models.architectures import KEYS
from llamaroll.models.sized import REQUIRED, STRAY, UNWANTED
from llamaroll.native.library import Library, NativeError
from llamaroll.native.model import tensors_wanted
from llamaroll.source import bases, recipe


def record(build: Build) -> dict[str, list[str]]:
    """Returns lines for each architecture that the build knows. Each has a shape and the tensors of that shape."""
    recorded = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "keys.gguf"
        for architecture in KEYS:
            writer.write(path, architecture, tiny.keys_of(architecture), [])
            try:
                wanted = tensors_wanted(Library.load(build), path)
            except NativeError as error:
                if "unknown model architecture" in str(error):
                    continue
                raise SystemExit(f"{architecture} on {build.title}: {error}") from None
            names = defaultdict(list)
            for name, shape in sorted(wanted.items()):
                stray = STRAY.search(name) or UNWANTED.get(architecture) in name.split(".")
                if not stray or REQUIRED.get(architecture) == name:
                    names["x".join(map(str, shape))].append(name)
            recorded[architecture] = [" ".join([shape, *names[shape]]) for shape in sorted(names)]
    return recorded


def main() -> None:
    shapes: dict[str, list[dict[str, list[str]]]] = {architecture: [] for architecture in KEYS}
    for version in bases.pinned():
        build = builder.build(recipe.choose(base=version, stock=True), Options())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            recorded = process.submit(record, build).result()
        for architecture, tensors in recorded.items():
            if same := [variant for variant in shapes[architecture] if variant["tensors"] == tensors]:
                same[0]["bases"].append(version)
            else:
                shapes[architecture].append({"bases": [version], "tensors": tensors})
    tiny.SHAPES.write_text(json.dumps(shapes, indent=1) + "\n")


if __name__ == "__main__":
    main()
