"""Makes a random model say what a test needs."""

import numpy as np


def saying(model, text, *, end="<|im_end|>", firmly=True):
    """Returns the options that make one generation write `text`. Unless `firmly`, other tokens stay possible."""
    script, starts = model.tokenize(text + end, start=False), []

    def hook(tokens, logits):
        starts.append(len(tokens))
        wanted = script[min(len(tokens) - starts[0], len(script) - 1)]
        logits[:] = -np.inf if firmly else logits
        logits[wanted] = 1000

    return {"logits_hook": hook, "max_tokens": len(script) + 50}
