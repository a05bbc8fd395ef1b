"""Makes a random model say what a test needs."""

import numpy as np

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS | {"required": ["city"]}}}]
QWEN_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"


def saying(model, text, *, end="<|im_end|>", firmly=True):
    """Returns the options that make one generation write `text`. Unless `firmly`, other tokens stay possible."""
    script, starts = model.tokenize(text + end, start=False), []

    def hook(tokens, logits):
        starts.append(len(tokens))
        wanted = script[min(len(tokens) - starts[0], len(script) - 1)]
        logits[:] = -np.inf if firmly else logits
        logits[wanted] = 1000

    return {"logits_hook": hook, "max_tokens": len(script) + 50}


def answer(model, text, thought="Hmm."):
    return saying(model, f"{thought}\n</think>\n\n{text}")
