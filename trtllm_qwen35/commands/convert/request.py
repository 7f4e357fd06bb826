"""What the user asks of a conversion."""

from dataclasses import dataclass

from ...hosts.capabilities import UNKNOWN_HOST, capabilities_of
from ...hosts.gpus import OLDEST_SM, Gpu
from ...hosts.options.values import Backend, Options
from ...hosts.releases import Release
from ...planning.target import Target


@dataclass(frozen=True)
class ConvertRequest:
    dtype: str | None = None
    """Decode every weight to this."""
    text_only: bool = False
    release: Release | None = None
    gpu: Gpu | None = None

    @property
    def target(self) -> Target | None:
        """The target whose plan to apply. An older GPU has none: the embedded engine takes every format."""
        if (self.gpu and self.gpu.sm < OLDEST_SM and not self.release) or not (self.gpu or self.release):
            return None
        host = capabilities_of(self.release) if self.release else UNKNOWN_HOST
        return Target(Backend.PYTORCH, self.gpu, Options(dtype=self.dtype or "auto"), host=host)
