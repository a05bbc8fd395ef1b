"""An editor's completion loop. Each line of input is a new version of the line being typed at the end of a file.

python examples/editor.py model.gguf notes.txt
"""

import sys
from pathlib import Path

import llamaroll

with llamaroll.load(sys.argv[1]) as model:
    document = Path(sys.argv[2]).read_text(encoding="utf-8-sig") or "\n"
    model.generate(document, max_tokens=0).read()  # The model remembers a prompt, and decodes only what changes.
    for line in sys.stdin:
        typed = line.rstrip("\n")
        # The prompt is text, so the suggestion finishes a word that is half typed.
        suggestion = model.generate(document + typed, max_tokens=16, stop="\n", draft=llamaroll.PromptLookup())
        print(f"{typed}[{suggestion.read()}] ({suggestion.statistics.decoded_again} tokens decoded again)")
