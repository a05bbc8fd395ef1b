"""Runs llama-cpp-python's OpenAI server on the drop-in. It takes that server's options."""

from types import SimpleNamespace
from typing import Any

from llamaroll import _cpus
from llamaroll._errors import LlamarollError
from llamaroll.compat import install

if __name__ == "__main__":
    try:
        from llama_cpp.server import __main__ as server
        from llama_cpp.server import settings
        from llama_cpp.server.app import create_app
        from starlette.middleware import Middleware

        from llamaroll.compat._requests import AdaptRequests
    except ImportError as error:
        raise LlamarollError(f"{error}. Install llama-cpp-python with its [server] extra.") from None

    def create_adapted_app(**settings: Any) -> Any:
        app = create_app(**settings)
        app.user_middleware.append(Middleware(AdaptRequests))  # innermost, so that its answers get the CORS headers
        return app

    defaults = {"logits_all": False, "n_threads": _cpus.threads(), "n_threads_batch": _cpus.threads()}
    for model in (settings.ModelSettings, settings.Settings, settings.ConfigFileSettings):
        for name in defaults.keys() & model.model_fields.keys():
            model.model_fields[name].default = defaults[name]
        model.model_rebuild(force=True)
    vars(settings)["multiprocessing"] = SimpleNamespace(cpu_count=_cpus.threads)  # It turns -1 threads into this count.

    install()
    vars(server)["create_app"] = create_adapted_app
    server.main()  # type: ignore[no-untyped-call]
