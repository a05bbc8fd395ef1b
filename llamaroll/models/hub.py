"""Download files from Hugging Face."""

from pathlib import Path

from llamaroll._errors import LlamarollError


def download(repository: str, name: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise LlamarollError("this model needs the `hub` extra. Install llamaroll again with [hub].") from None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).partition("\n")[0]
        raise LlamarollError(
            f"cannot download {name} of {repository} ({cause}). Check the names and the network."
        ) from None
