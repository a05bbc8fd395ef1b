"""llama.cpp's quantizer, which is what llama-quantize runs."""

from pathlib import Path

from llamaroll.native.library import Library


def quantize(library: Library, source: Path, destination: Path, quant: str) -> None:
    """Write a quantized copy of a model. `quant` is one of llama-quantize's names, such as Q4_K_M."""
    c, ffi = library.c, library.ffi
    params = ffi.new("llama_model_quantize_params *", c.llama_model_quantize_default_params())
    params.ftype, params.nthread = getattr(c, f"LLAMA_FTYPE_MOSTLY_{quant}"), 1
    library.first_error = ""
    if c.llama_model_quantize(bytes(source), bytes(destination), params):
        raise library.failure(f"llama.cpp cannot quantize the model to {quant}")
