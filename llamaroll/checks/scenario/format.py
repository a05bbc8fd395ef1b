"""A scenario: settings and steps. The built-in suite, the fuzzer's findings and bug reports all use it."""

from dataclasses import dataclass, field, replace
from typing import Any

from llamaroll.checks.scenario.steps import Reopen, Step
from llamaroll.native.context import Settings

FORMAT = 2
"""The version that is written. Format 1 is a part of it."""
DIRTY = 0x3E
"""As a float, 0x3e3e3e3e is a plausible 0.19."""
NAN = 0xFF

_VARIANTS: list[dict[str, Any]] = [
    {},
    {"dirty": DIRTY, "portable": True},
    {"unified": True, "portable": True},
    {"unified": True, "dirty": DIRTY},
    {"flash": True},
    {"replay": True, "dirty": DIRTY},
    {"replay": True, "dirty": NAN, "unified": True, "portable": True},
]


@dataclass(frozen=True)
class Scenario:
    name: str
    steps: tuple[Step, ...]
    settings: dict[str, Any] = field(default_factory=dict)
    """The fields of Settings that it fixes."""
    about: str = ""
    only: tuple[str, ...] = ()
    """The architectures that it is for, if not all."""
    path: str | None = None
    """The file that it was read from, or None for a built-in scenario."""

    def applies_to(self, architecture: str) -> bool:
        return not self.only or architecture in self.only

    @property
    def replays_later(self) -> bool:
        """Whether a step opens a new context in replay mode."""
        return any(isinstance(step, Reopen) and step.replay for step in self.steps)

    def in_mode(self, *, replay: bool) -> "Scenario":
        """This scenario limited to one mode. A mode that the scenario names itself wins."""
        return replace(self, settings={"replay": replay} | self.settings)

    def variants(self) -> list[Settings]:
        """The settings to run under. Those that the scenario does not fix vary: the cache, and the mode."""
        may_replay = self.settings.get("replay", True)
        every = [Settings(**(each | self.settings)) for each in _VARIANTS if may_replay or "replay" not in each]
        later = self.replays_later
        return list(dict.fromkeys(each if each.replay or later else replace(each, portable=False) for each in every))

    def fixed(self, settings: Settings) -> "Scenario":
        """The same steps under these settings alone."""
        plain = Settings()
        fields = vars(settings).items()
        varied = {name for variant in _VARIANTS for name in variant}
        return replace(self, settings={k: v for k, v in fields if k in varied or v != getattr(plain, k)})

    def setting_lines(self) -> list[str]:
        return [f"{name.replace('_', '-')} {_word(name, value)}" for name, value in self.settings.items()]

    def __str__(self) -> str:
        head = [f"format {FORMAT}"]
        head += [f"about {self.about}"] * bool(self.about) + [f"only {' '.join(self.only)}"] * bool(self.only)
        return "\n".join([*head, *self.setting_lines(), "", *map(str, self.steps)]) + "\n"


def _word(name: str, value: int | None) -> str:
    if name == "dirty":
        return "off" if value is None else "nan" if value == NAN else hex(value)
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def describe(settings: Settings) -> str:
    cache = "clean" if settings.dirty is None else "dirty"
    mode = f"{'portable ' * settings.portable}replay, " * settings.replay
    precision = ", Q8_0 and flash" if settings.quantized else ", F16 and flash" * settings.flash
    return f"{mode}{cache}, {'unified' if settings.unified else 'per-sequence'}{precision}"
