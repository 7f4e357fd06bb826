"""4-bit integers in groups. ModelOpt packs two rows into each row of bytes."""

from .integers import Integers
from .linear import Leaves, Linear, Quantizer, Scheme, count_groups, in_modelopt_names
from .stored import FLOATS

LABEL, AWQ_LABEL = "INT4", "W4A16_AWQ"


class Int4(Integers):
    name = "INT4"
    bits = 4
    labels = (AWQ_LABEL, LABEL)
    weights = (("weight", "U8"), ("weight_packed", "I32"), ("qweight", "I32"))

    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        if "weight" not in leaves:
            return self.in_words(name, rows, columns, leaves)
        scale = leaves.get("weight_scale")
        if scale is None or scale.dtype not in FLOATS or not count_groups(scale, rows, columns):
            return None
        if leaves["weight"].shape != (rows / 2, columns) or "weight_scale_2" in leaves:
            return None
        return in_modelopt_names(self, name, rows, columns, leaves)

    def label(self, linear: Linear, declared: str) -> str:
        return AWQ_LABEL if linear.quantizer is Quantizer.MODELOPT else LABEL

    def label_of_scheme(self, scheme: Scheme) -> str | None:
        return LABEL if scheme["weights"].get("strategy") in ("group", "channel") else None

    def compressed_scheme(self, linear: Linear, scheme: Scheme) -> Scheme:
        weights = scheme["weights"] | {"strategy": "group", "symmetric": linear.zero_point is None}
        return {"weights": weights, "format": "pack-quantized"}


FORMAT = Int4()
