"""Says which parts of a model go to a GPU or another device."""

from dataclasses import dataclass

ALL_LAYERS = 9999


@dataclass(frozen=True)
class Placement:
    gpu_layers: int = 0
    kv_offload: bool = True
    """Whether the attention cache and the states go with their layers, instead of staying in CPU memory."""

    def flags(self) -> list[str]:
        """Returns the placement as llama-server's flags. Without -ngl, it offloads all the layers that fit."""
        layers = ["-ngl", str(self.gpu_layers)] * (self.gpu_layers < ALL_LAYERS)
        return layers + ["--no-kv-offload"] * (not self.kv_offload)

    def fields(self) -> dict[str, int]:
        """Returns the values for a report or a C program, in which -1 stands for all layers."""
        return vars(self) | ({"gpu_layers": -1} if self.gpu_layers >= ALL_LAYERS else {})

    def on(self, device: str) -> str:
        """Describes the placement for a title."""
        count = self.gpu_layers
        layers = "all layers" if count >= ALL_LAYERS else f"{count} layer{'s' * (count > 1)}"
        return f"{layers} on {device}" + ", --no-kv-offload" * (not self.kv_offload)


CPU = Placement()
