"""Says where a run's models were computed, for its report."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.build.placement import Placement
from llamaroll.build.result import Build
from llamaroll.harness import lab
from llamaroll.harness.pool import CrashError, Worker


@dataclass(frozen=True)
class Site:
    backend: str
    """The backend that computed the offloaded layers. It is `cpu` if there were none, whatever the build has."""
    devices: tuple[str, ...]
    placement: Placement

    @classmethod
    def of(cls, build: Build, placement: Placement, devices: tuple[str, ...]) -> "Site":
        backend = "cpu" if not placement.gpu_layers else "gpu" if build.backend == "cpu" else build.backend
        return cls(backend, devices, placement)

    @classmethod
    def find(cls, build: Build, placement: Placement) -> "Site":
        """Asks the library for its devices. Raises OffloadError if the placement needs one, and there is none."""
        if not placement.gpu_layers:
            return cls.of(build, placement, ())
        with closing(Worker(build)) as worker:
            try:
                return cls.of(build, placement, worker.call(lab.devices, lab.Subject(Path(), placement)))
            except CrashError as crash:
                cause = f"llama.cpp crashed while it looked for devices ({crash.detail})"
                raise LlamarollError(f"{cause}. Check the driver.") from None

    def after(self, title: str) -> str:
        """Returns the title of a build or a machine, followed by the placement unless all ran on the CPU."""
        devices = f" ({'; '.join(self.devices)})" if self.devices else ""
        return f"{title}, {self.placement.on(self.backend + devices)}" if self.placement.gpu_layers else title

    def as_json(self) -> dict[str, object]:
        return {"backend": self.backend, "devices": self.devices, **self.placement.fields()}
