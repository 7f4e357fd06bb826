"""A stand-in for NVIDIA's management library, as a module that children can import too."""

_SOURCE = """
from types import SimpleNamespace
class NVMLError(Exception): ...
class NVMLError_NotSupported(NVMLError): ...
nvmlInit = nvmlShutdown = lambda: None
nvmlDeviceGetCount = lambda: len(CARDS)
nvmlDeviceGetHandleByIndex = lambda index: CARDS[index]
nvmlDeviceGetUUID = lambda card: card[0]
nvmlDeviceGetName = lambda card: card[1]
nvmlDeviceGetCudaComputeCapability = lambda card: divmod(card[2], 10)
def nvmlDeviceGetMemoryInfo(card):
    if card[3] is None:
        raise NVMLError_NotSupported
    return SimpleNamespace(total=card[3] << 20)
"""


def write_nvml(folder, *cards):
    """Each card is its UUID, name, compute capability and MiB."""
    (folder / "pynvml.py").write_text(f"CARDS = {cards!r}{_SOURCE}")
