"""An editor's completion loop. Each line of input is a new version of the line being typed at the end of a file.

python examples/editor.py model.gguf notes.txt
"""

import sys
from pathlib import Path

import llamaroll

with llamaroll.load(sys.argv[1]) as model:
    document = model.tokenize(Path(sys.argv[2]).read_text(encoding="utf-8-sig"))
    sequence = model.context(length=len(document) + 1024).sequence()
    sequence.extend(document)
    sequence.pin()  # however much is typed and deleted, the file is not decoded again
    for line in sys.stdin:
        typed = line.rstrip("\n")
        rewind = sequence.move_to(document + model.tokenize(typed, start=False, special=False))
        suggestion = sequence.generate(max_tokens=16, stop="\n", draft=llamaroll.PromptLookup()).read()
        print(f"{typed}[{suggestion}] ({rewind.decoded} tokens decoded again)")
