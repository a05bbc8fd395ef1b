"""A server's settings and the requests that it got, and the file that holds them."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from llamaroll._errors import LlamarollError
from llamaroll.models.architectures import KEYS

FORMAT = 1
COMPLETION, ADAPTERS = "/completion", "/lora-adapters"


@dataclass(frozen=True)
class Settings:
    architecture: str
    flags: dict[str, Any] = field(default_factory=dict)
    """Options of llama-server. One that takes no value has the value True."""
    lora: bool = False
    mtp: bool = False
    drafter: str | None = None
    """The architecture of the draft model. The target's own architecture means the target itself."""
    tight: bool = False
    """Whether the slots share a cache that has room for only one of them at full length."""

    def words(self) -> list[str]:
        return [
            word for flag, value in self.flags.items() for word in ([flag] if value is True else [flag, str(value)])
        ]

    def __str__(self) -> str:
        extras = {"an adapter": self.lora, "an MTP head": self.mtp, f"a {self.drafter} drafter": self.drafter}
        names = " and ".join(name for name, present in extras.items() if present)
        return f"{self.architecture}{f' with {names}' if names else ''}, {' '.join(self.words())}"


@dataclass(frozen=True)
class Request:
    path: str
    body: Any
    delay_ms: int = 0
    """How long after the start of its wave the request is sent."""
    hang_up: int | None = None
    """The number of streamed tokens after which the client hangs up."""

    def __str__(self) -> str:
        ending = "" if self.hang_up is None else f", hanging up after {self.hang_up} tokens"
        return f"POST {self.path} {json.dumps(self.body, separators=(',', ':'))}{ending}"


Wave = list[Request]


@dataclass(frozen=True)
class Episode:
    settings: Settings
    waves: list[Wave]

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}) + "\n"


def read(path: Path) -> Episode:
    try:
        data = json.loads(path.read_bytes())
        if data["format"] > FORMAT:
            raise LlamarollError(f"{path} has format {data['format']}, which is too new. Upgrade llamaroll.")
        settings = Settings(**data["settings"])
        waves = [[Request(**request) for request in wave] for wave in data["waves"]]
        if strange := {settings.architecture, settings.drafter or settings.architecture} - KEYS.keys():
            raise ValueError(f"unknown architecture {strange.pop()}")
        if not all(request.path.startswith(("/slots/", COMPLETION, ADAPTERS)) for wave in waves for request in wave):
            raise ValueError("a request has an unknown path")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LlamarollError(f"{path} is not an episode ({error}). Pass a file that fuzz-server wrote.") from None
    return Episode(settings, waves)
