"""A search for a likely continuation. Each step branches the best texts so far, and decodes the branches together.

python examples/tree_search.py model.gguf "The secret of a good soup is"
"""

import itertools
import statistics
import sys

import llamaroll

KEPT, BRANCHES, STEPS = 2, 3, 4

with llamaroll.load(sys.argv[1]) as model:
    context = model.context(sequences=KEPT * (BRANCHES + 1), length=1024, unified=True)
    root, seeds = context.sequence(), itertools.count()
    root.extend(model.tokenize(sys.argv[2]))
    logprobs: dict[llamaroll.Sequence, list[float]] = {root: []}
    for _ in range(STEPS):
        parents = {parent.fork(): parent for parent in logprobs for _ in range(BRANCHES)}
        steps = {child: child.generate(max_tokens=8, temperature=1, seed=next(seeds), logprobs=0) for child in parents}
        llamaroll.Batch(steps.values()).read()
        for child, step in steps.items():
            logprobs[child] = logprobs[parents[child]] + [each.logprob for each in step.logprobs]
        best = sorted(steps, key=lambda child: -statistics.fmean(logprobs[child] or [-100]))[:KEPT]
        for sequence in logprobs.keys() - best:
            sequence.close()
        logprobs = {sequence: logprobs[sequence] for sequence in best}
    for sequence, values in logprobs.items():
        print(f"{statistics.fmean(values or [-100]):.2f} {model.detokenize(sequence.tokens)!r}")
