"""Speculative loops that print a digest of every logit. A process can load one build, so this is a program."""

import hashlib
import json
import random
import sys
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import Library
from llamaroll.native.model import Model

ROOM = 400


def speculate(model, *, draft, tokens, stepwise=False, only_kept=False, with_logits=False, **settings):
    """Two sequences verify drafts until each has kept `tokens`.

    With `stepwise` there is one, every batch is one token, and with `only_kept` no rejected token is decoded.
    """
    rng, digest, kept, rejections = random.Random(draft), hashlib.sha256(), 0, 0
    sequences, logits = range(1 if stepwise else 2), []
    with Context(model, Settings(sequences=len(sequences), length=512, ubatch=256, **settings)) as context:
        assert (context.window, context.replay) == (settings["window"], settings.get("replay", False))
        while kept < tokens:
            if not 0 < max(map(context.length, sequences)) < ROOM:
                context.clear(data=False)
                context.decode({seq: [rng.randrange(model.vocabulary) for _ in range(21)] for seq in sequences})
            batch = {seq: [rng.randrange(model.vocabulary) for _ in range(draft + 1)] for seq in sequences}
            keep = [1 + rng.choice([rng.randint(0, draft), *[rng.randint(0, min(draft, 3))] * 5]) for _ in sequences]
            if stepwise:
                rows = [context.decode({0: [token]})[0] for token in batch[0][: keep[0] if only_kept else None]]
                rows = rows[: keep[0]]
            else:
                rows = context.decode(batch).values()
            for row in rows:
                assert row.std() > 0, "logits that are all equal, or NaN, would prove nothing"
                digest.update(row.tobytes())
                logits += row.tolist() if with_logits else []
            for seq in sequences if context.window and not only_kept else []:
                context.truncate(seq, length=context.length(seq) - (draft + 1 - keep[seq]))
            kept, rejections = kept + keep[0], rejections + (keep[0] <= draft)
        return {
            "digest": digest.hexdigest(),
            "rejections": rejections,
            "reused": context.graphs_reused,
            "logits": logits,
        }


if __name__ == "__main__":
    library, results = Library.load(Build.at(Path(sys.argv[1]))), []
    for path, runs in json.load(sys.stdin):
        with Model(library, Path(path)) as model:
            results.append([speculate(model, **run) for run in runs])
    print(json.dumps(results))
