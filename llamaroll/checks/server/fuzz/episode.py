"""A server's settings and the requests that it got, and the file that holds them."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from llamaroll._errors import LlamarollError
from llamaroll.checks.server.fuzz.damage import Damage
from llamaroll.checks.server.fuzz.disk import EVENTS
from llamaroll.models.architectures import KEYS

FORMAT = 3
COMPLETION, ADAPTERS = "/completion", "/lora-adapters"
_ROLLBACK_FLAGS = ("--gdn-replay", "--no-gdn-replay", "--rs-window")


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
    one_layer: bool = False
    """Whether the attention model has one layer. Its cells then depend on no earlier token, so shifts are exact."""

    @property
    def context(self) -> int | None:
        """The tokens that a slot has room for, if the flags say so."""
        sharing = 1 if "--kv-unified" in self.flags else self.flags.get("-np", 1)
        return self.flags.get("--kv-unified-per-slot") or self.flags.get("-c", 0) // sharing or None

    @property
    def shifts_at(self) -> int | None:
        """The context of a slot, if the server shifts a slot that is full."""
        return self.context if "--context-shift" in self.flags else None

    @property
    def images(self) -> bool:
        """Whether the server has a vision projector."""
        return "--image-min-tokens" in self.flags

    def with_rollback(self, flags: dict[str, Any]) -> "Settings":
        others = {flag: value for flag, value in self.flags.items() if flag not in _ROLLBACK_FLAGS}
        return replace(self, flags=others | flags)

    def words(self) -> list[str]:
        return [
            word for flag, value in self.flags.items() for word in ([flag] if value is True else [flag, str(value)])
        ]

    def __str__(self) -> str:
        extras: dict[str, object] = {"one layer": self.one_layer, "an adapter": self.lora, "an MTP head": self.mtp}
        extras["a projector"] = self.images
        extras[f"a {self.drafter} drafter"] = self.drafter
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
    damage: Damage | None = None
    """What is wrong with the file that the request restores. Later requests find the file whole again."""
    asleep: bool = False
    """Whether the request's wave waits until the server has gone to sleep."""
    restart: dict[str, Any] | None = None
    """If given, the server is started again before the request's wave, with these options for rollback."""
    disk: str | None = None
    """What happens to the disk cache or to its servers before the request's wave."""

    def __str__(self) -> str:
        remarks = {
            f"hanging up after {self.hang_up} tokens": self.hang_up is not None,
            f"from a file with {self.damage}": self.damage is not None,
            "to a sleeping server": self.asleep,
            f"after a restart with {json.dumps(self.restart)}": self.restart is not None,
            f"after the disk cache's event {self.disk!r}": self.disk is not None,
        }
        sent = f"POST {self.path} {json.dumps(self.body, separators=(',', ':'))}"
        return ", ".join([sent, *(remark for remark, applies in remarks.items() if applies)])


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
        waves = [[_request(request) for request in wave] for wave in data["waves"]]
        if strange := {settings.architecture, settings.drafter or settings.architecture} - KEYS.keys():
            raise ValueError(f"unknown architecture {strange.pop()}")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise LlamarollError(f"{path} is not an episode ({error}). Pass a file that fuzz-server wrote.") from None
    return Episode(settings, waves)


def _request(data: dict[str, Any]) -> Request:
    request = replace(Request(**data), damage=Damage(**data["damage"]) if data.get("damage") else None)
    if not request.path.startswith(("/slots/", COMPLETION, ADAPTERS)):
        raise ValueError("a request has an unknown path")
    if request.damage and not request.body["filename"].isalnum():
        raise ValueError("a request damages a file that is not a slot's")
    if request.disk not in (None, *EVENTS):
        raise ValueError("a request has an unknown event")
    return request
