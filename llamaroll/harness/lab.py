"""What a job finds in its worker's child process: the loaded library, and the model of the last job."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llamaroll.build.placement import CPU, Placement
from llamaroll.build.result import Build
from llamaroll.native import devices as native_devices
from llamaroll.native import quantize as native_quantize
from llamaroll.native.library import Library, NativeError
from llamaroll.native.model import Model, tensors_wanted


@dataclass(frozen=True)
class Subject:
    """A model file, and how it is run."""

    path: Path
    placement: Placement = CPU
    threads: int = 1
    same_bits: bool | None = None
    """Whether a check asks for the same bits."""
    q8_cache: bool = False
    """Whether a benchmark gives attention a Q8_0 cache."""


class Lab:
    """Keeps the last model open between jobs."""

    def __init__(self, build: Build, beat: Callable[[int], None], start_server: Callable[[int], str]) -> None:
        """`start_server` is given a number of threads, and returns the endpoint of an RPC server that has them."""
        self.library = Library.load(build)
        self.beat, self._start_server = beat, start_server
        self._subject: Subject | None = None
        self._model: Model | None = None
        self.kept: dict[object, Any] = {}
        """What jobs leave for later jobs on the same model. It is emptied when the model closes."""

    def model(self, subject: Subject) -> Model:
        if self._model is None or subject != self._subject:
            self._model, self._subject = self.open(subject), subject
        return self._model

    def rpc_server(self, subject: Subject) -> str | None:
        """Returns the endpoint of the RPC server for a subject, if the subject needs one."""
        remote = subject.placement.gpu_layers and self.library.build.backend == "rpc"
        return self._start_server(subject.threads) if remote else None

    def close_model(self) -> None:
        if self._model:
            self._model.close()
        self._model, self.kept = None, {}

    def open(self, subject: Subject, *, header_only: bool = False, endpoint: str | None = None) -> Model:
        """Closes the model that is kept, and opens one that the caller owns. `endpoint` replaces the RPC server's."""
        self.close_model()
        endpoint = endpoint or self.rpc_server(subject)
        return Model(self.library, subject.path, subject.placement, rpc_server=endpoint, header_only=header_only)


def load(lab: Lab, subject: Subject) -> str | None:
    """Returns the reason why the model does not load, or None if it loads."""
    try:
        lab.model(subject)
    except NativeError as error:
        return str(error)
    return None


def devices(lab: Lab, subject: Subject) -> tuple[str, ...]:
    """Returns the names of the devices that a subject's layers would go to, without loading it."""
    return tuple(native_devices.describe(lab.library, device) for device in _devices(lab, subject))


def device_memory(lab: Lab, subject: Subject) -> int:
    """Returns the bytes that those devices have together."""
    return sum(native_devices.memory(lab.library, device) for device in _devices(lab, subject))


def _devices(lab: Lab, subject: Subject) -> list[Any]:
    lab.close_model()
    return native_devices.find(lab.library, lab.rpc_server(subject)) if subject.placement.gpu_layers else []


def quantize(lab: Lab, source: Path, destination: Path, quant: str) -> None:
    native_quantize.quantize(lab.library, source, destination, quant)


def shapes(lab: Lab, keys_only: Path) -> dict[str, tuple[int, ...]]:
    return tensors_wanted(lab.library, keys_only)
