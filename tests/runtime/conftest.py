import pytest

import llamaroll
from llamaroll.checks.server import models
from llamaroll.models import tiny


@pytest.fixture
def load(library):
    """Loads test models: plain ones, or with `text` a tokenizer of single characters."""
    opened = []

    def load(architecture, *, text=False, **keys):
        build = library.build
        path = models.model(build, architecture, "test", keys) if text else tiny.candidates(architecture, build.base)[0]
        opened.append(llamaroll.load(path, threads=1))
        return opened[-1]

    yield load
    for model in opened:
        model.close()
