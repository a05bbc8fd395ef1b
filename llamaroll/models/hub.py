"""Download files from Hugging Face."""

from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.models import header


def download_model(repository: str, name: str, revision: str | None = None) -> Path:
    """Download a GGUF. If it is a part of a split model, the other parts come too, from the same commit."""
    path = download(repository, name, revision)
    if header.is_part(path):
        commit = path.parents[name.count("/")].name  # The cache keeps a file under snapshots/COMMIT/.
        for other in header.part_names(name):
            if other != name:
                download(repository, other, commit)
    return path


def download(repository: str, name: str, revision: str | None = None) -> Path:
    try:
        import huggingface_hub
        from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
    except ImportError:
        raise LlamarollError("this model needs the `hub` extra. Install llamaroll again with [hub].") from None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except GatedRepoError:
        raise LlamarollError(
            f"{repository} is gated. Accept its terms on its page at Hugging Face, "
            "and then run `hf auth login` or set HF_TOKEN."
        ) from None
    except RevisionNotFoundError:
        raise LlamarollError(f"{repository} has no revision {revision}. Name a branch, a tag or a commit.") from None
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        cause = str(error).partition("\n")[0]
        raise LlamarollError(
            f"cannot download {name} of {repository} ({cause}). Check the names and the network."
        ) from None
