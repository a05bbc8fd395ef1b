"""Runs llama-cpp-python's OpenAI server on the drop-in. It takes that server's options."""

import llama_cpp

from llamaroll._errors import LlamarollError
from llamaroll.compat import Llama

if __name__ == "__main__":
    try:
        from llama_cpp.server.__main__ import main
    except ImportError as error:
        raise LlamarollError(f"{error}. Install llama-cpp-python with its [server] extra.") from None
    llama_cpp.Llama = Llama  # type: ignore[misc]
    main()  # type: ignore[no-untyped-call]
