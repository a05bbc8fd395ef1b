"""Says where a run's models were computed, for its report."""

from contextlib import closing
from dataclasses import dataclass

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import ALL_LAYERS
from llamaroll.build.result import Build
from llamaroll.checks.driver import lab
from llamaroll.checks.driver.lab import Subject
from llamaroll.checks.driver.pool import CrashError, Worker


@dataclass(frozen=True)
class Placement:
    backend: str
    """The backend that computed the offloaded layers. It is `cpu` if there were none, whatever the build has."""
    devices: tuple[str, ...]
    gpu_layers: int
    """The number of offloaded layers, or -1 for all."""
    kv_offload: bool

    @classmethod
    def of(cls, build: Build, subject: Subject, devices: tuple[str, ...]) -> "Placement":
        backend = "cpu" if not subject.gpu_layers else "gpu" if build.backend == "cpu" else build.backend
        return cls(backend, devices, -1 if subject.gpu_layers >= ALL_LAYERS else subject.gpu_layers, subject.kv_offload)

    @classmethod
    def find(cls, build: Build, subject: Subject) -> "Placement":
        """Asks the library for its devices. Raises OffloadError if the subject needs one, and there is none."""
        if not subject.gpu_layers:
            return cls.of(build, subject, ())
        with closing(Worker(build)) as worker:
            try:
                return cls.of(build, subject, worker.call(lab.devices, subject))
            except CrashError as crash:
                cause = f"llama.cpp crashed while it looked for devices ({crash.detail})"
                raise LlamarollError(f"{cause}. Check the driver.") from None

    def after(self, title: str) -> str:
        """Returns the title of a build or a machine, followed by the placement unless all ran on the CPU."""
        if not self.gpu_layers:
            return title
        layers = "all layers" if self.gpu_layers < 0 else f"{self.gpu_layers} layer{'s' * (self.gpu_layers > 1)}"
        devices = f" ({'; '.join(self.devices)})" if self.devices else ""
        return f"{title}, {layers} on {self.backend}{devices}" + ", --no-kv-offload" * (not self.kv_offload)
