"""A scenario: settings and steps. The built-in suite, the fuzzer's findings and bug reports all use it."""

from dataclasses import dataclass, field, replace
from typing import Any

from llamaroll.checks.steps import Step
from llamaroll.native.context import Settings

FORMAT = 1
DIRTY = 0x3E
"""As a float, 0x3e3e3e3e is a plausible 0.19."""
NAN = 0xFF

_VARIANTS: list[dict[str, Any]] = [
    {},
    {"dirty": DIRTY},
    {"unified": True},
    {"unified": True, "dirty": DIRTY},
    {"flash": True},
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
    """None for a built-in one."""

    def applies_to(self, architecture: str) -> bool:
        return not self.only or architecture in self.only

    def variants(self) -> list[Settings]:
        """Clean and dirty, unified and not, and once as users run, as far as the scenario leaves those open."""
        return list(dict.fromkeys(Settings(**(variant | self.settings)) for variant in _VARIANTS))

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
    return f"{cache}, {'unified' if settings.unified else 'per-sequence'}{', F16 and flash' * settings.flash}"
