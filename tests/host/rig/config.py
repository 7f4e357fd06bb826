"""The simulated machine. Each field can also be set as HOST_RIG_<FIELD> in the environment."""

import contextlib
import dataclasses
import os


@dataclasses.dataclass(slots=True)
class Settings:
    sm: int = 120
    gpu_bytes: int = 32 << 30
    # Off: activations and an FP8 KV cache are scaled but keep full precision, so that logits can be
    # compared tightly with an oracle whose weights alone are quantized.
    round_activations: bool = False
    # On: run the host's Triton kernels in Triton's interpreter (seconds a token).
    interpret_triton: bool = False
    # On: run our own Triton kernels in the interpreter, in place of their plain forms.
    interpret_fused: bool = False
    # On: decode steps use the stand-ins of `capturable`, and the KV cache has a fixed size.
    capturable: bool = False
    # On: as from 1.3.0rc5, the scheduler reserves no room for the blocks that a prompt could reuse.
    expects_reuse: bool = False
    # On: tensors, Triton, Humming and CUDA graphs are those of this machine's GPU. Read at installation.
    on_gpu: bool = False

    @classmethod
    def from_environment(cls):
        values = {}
        for field in dataclasses.fields(cls):
            if text := os.environ.get(f"HOST_RIG_{field.name.upper()}"):
                values[field.name] = field.type(int({"true": 1, "false": 0}.get(text.lower(), text)))
        return cls(**values)


settings = Settings.from_environment()


@contextlib.contextmanager
def configured(**changes):
    before = {name: getattr(settings, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(settings, name, value)
        yield settings
    finally:
        for name, value in before.items():
            setattr(settings, name, value)
