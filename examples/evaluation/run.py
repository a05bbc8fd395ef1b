"""Runs lm-evaluation-harness on a model. It needs `pip install lm-eval`.

python examples/evaluation/run.py model.gguf [TASK ...]

Without a task it runs `capitals`, which is defined in this folder.
"""

import os
import sys
from collections import defaultdict
from pathlib import Path

import lm_eval
from lm_eval.api.model import LM
from lm_eval.tasks import TaskManager
from lm_eval.utils import make_table

import llamaroll


class Adapter(LM):
    def __init__(self, model: llamaroll.Model) -> None:
        super().__init__()
        self.model = model

    def loglikelihood(self, requests):
        """One call scores all the answers to a prompt. In sorted order, a prompt reuses the last one's beginning."""
        answers, found = defaultdict(list), {}
        for prompt, answer in (request.args for request in requests):
            answers[prompt].append(answer)
        for prompt in sorted(answers):
            scores = self.model.score(prompt or "\n", answers[prompt], top=1)
            for answer, tokens in zip(answers[prompt], scores, strict=True):
                greedy = all(each.token in each.top for each in tokens)
                found[prompt, answer] = sum(each.logprob for each in tokens), greedy
        return [found[request.args] for request in requests]

    def loglikelihood_rolling(self, requests):
        """A text must fit in the model's trained length."""
        start = self.model.tokenize("") or self.model.tokenize("\n")
        texts = [self.model.tokenize(request.args[0], start=False) for request in requests]
        return [sum(each.logprob for each in tokens) for tokens in self.model.score(start, texts)]

    def generate_until(self, requests):
        return [
            self.model.generate(
                prompt,
                stop=options.get("until", ()),
                max_tokens=options.get("max_gen_toks", 256),
                temperature=options.get("temperature", 0),
            ).read()
            for prompt, options in (request.args for request in requests)
        ]


if __name__ == "__main__":
    with llamaroll.load(sys.argv[1]) as model:
        os.chdir(Path(__file__).parent)  # The task names its data by a relative path.
        tasks = TaskManager(include_path=".", include_defaults=bool(sys.argv[2:]))
        print(
            make_table(lm_eval.simple_evaluate(Adapter(model), tasks=sys.argv[2:] or ["capitals"], task_manager=tasks))
        )
