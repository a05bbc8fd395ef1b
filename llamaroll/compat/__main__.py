"""Runs llama-cpp-python's OpenAI server on the drop-in. It takes that server's options."""

from typing import Any

import llama_cpp

from llamaroll._errors import LlamarollError
from llamaroll.compat import Llama

if __name__ == "__main__":
    try:
        from llama_cpp.server import __main__ as server
        from llama_cpp.server.app import create_app
        from starlette.middleware import Middleware

        from llamaroll.compat._requests import AdaptRequests
    except ImportError as error:
        raise LlamarollError(f"{error}. Install llama-cpp-python with its [server] extra.") from None

    def create_adapted_app(**settings: Any) -> Any:
        app = create_app(**settings)
        app.user_middleware.append(Middleware(AdaptRequests))  # innermost, so that its answers get the CORS headers
        return app

    llama_cpp.Llama = Llama  # type: ignore[misc]
    vars(server)["create_app"] = create_adapted_app
    server.main()  # type: ignore[no-untyped-call]
