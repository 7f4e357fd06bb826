"""8-bit integers, with a scale for the whole weight, for each row or for each group."""

from .integers import Integers
from .linear import Leaves, Linear, Quantizer, Scheme, count_groups, in_modelopt_names
from .stored import FLOATS

WEIGHT_ONLY_LABEL, LABEL = "W8A16", "W8A8_SQ_PER_CHANNEL"


class Int8(Integers):
    name = "INT8"
    bits = 8
    labels = (WEIGHT_ONLY_LABEL, LABEL)
    weights = (("weight", "I8"), ("weight_packed", "I32"), ("qweight", "I32"))
    roles = (*Integers.roles, "input_zero_point")

    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        if "weight" not in leaves:
            return self.in_words(name, rows, columns, leaves)
        scale, zeros = leaves.get("weight_scale"), leaves.get("weight_zero_point")
        if leaves["weight"].shape != (rows, columns) or scale is None or scale.dtype not in FLOATS:
            return None
        if not (scale.is_scalar or scale.shape == (rows,) or count_groups(scale, rows, columns)):
            return None
        if "weight_scale_2" in leaves or (zeros and (zeros.dtype, zeros.shape) != ("I8", scale.shape)):
            return None
        found = in_modelopt_names(self, name, rows, columns, leaves)
        return found and found._replace(zero_point=zeros, input_zero_point=leaves.get("input_zero_point"))

    def label(self, linear: Linear, declared: str) -> str:
        return LABEL if linear.input_scale or declared == LABEL else WEIGHT_ONLY_LABEL

    def label_of_scheme(self, scheme: Scheme) -> str | None:
        return LABEL if scheme.get("input_activations") else WEIGHT_ONLY_LABEL

    def scheme(self, label: str, group: int | None) -> Scheme:
        numbers = super().scheme(label, group)["weights"]
        return {"weights": numbers | {"strategy": "group" if group else "channel"}}

    def compressed_scheme(self, linear: Linear, scheme: Scheme) -> Scheme:
        weights = scheme["weights"] | {"symmetric": linear.zero_point is None}
        packed = linear.quantizer is Quantizer.COMPRESSED
        return {"weights": weights, "format": "pack-quantized" if packed else "int-quantized"}


FORMAT = Int8()
