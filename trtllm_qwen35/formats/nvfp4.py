"""NVFP4: two E2M1 codes a byte, an FP8 scale for each group, and one scale for the whole weight."""

from .linear import MODELOPT_ROLES, Format, Leaves, Linear, Quantizer, Scheme, count_groups, in_modelopt_names
from .stored import TensorInfo

GROUP = 16
RANGE = 6.0 * 448.0
"""The largest code times the largest group scale."""
LABEL, AWQ_LABEL, WEIGHT_ONLY_LABEL = "NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"


def is_weight_only(linear: Linear, declared: str) -> bool:
    """NVIDIA's own weight-only exports may carry activation scales; their label then decides."""
    return linear.input_scale is None or linear.group_size != GROUP or declared == WEIGHT_ONLY_LABEL


def _names(leaves: Leaves) -> tuple[str, str]:
    """The roles of the weight and of its second scale, which compressed-tensors names otherwise."""
    if "weight_packed" in leaves:
        return "weight_packed", "weight_global_scale"
    return "weight", "weight_scale_2"


class Nvfp4(Format):
    name = "NVFP4"
    bits = 4
    labels = (LABEL, AWQ_LABEL, WEIGHT_ONLY_LABEL)
    weights = (("weight", "U8"), ("weight_packed", "U8"))
    roles = (*MODELOPT_ROLES, "weight_packed", "weight_global_scale", "input_global_scale")
    grouped = True

    def recognise(self, name: str, rows: int, columns: int, leaves: Leaves) -> Linear | None:
        weight_role, scale_2_role = _names(leaves)
        weight, scale, scale_2 = leaves[weight_role], leaves.get("weight_scale"), leaves.get(scale_2_role)
        if scale is None or scale.dtype != "F8_E4M3" or not count_groups(scale, rows, columns):
            return None
        if weight.shape != (rows, columns // 2) or scale_2 is None or not scale_2.is_scalar:
            return None
        if weight_role == "weight":
            return in_modelopt_names(self, name, rows, columns, leaves)
        input_scale = leaves.get("input_global_scale")
        if input_scale and not input_scale.is_scalar:
            return None
        return Linear(
            name, rows, columns, self, weight, scale, scale_2, input_scale, quantizer=Quantizer.COMPRESSED
        )

    def required_roles(self, rows: int, leaves: Leaves) -> tuple[str, ...]:
        weight_role, scale_2_role = _names(leaves)
        if leaves[weight_role].shape[:1] != (rows,):  # ModelOpt's INT4 is also bytes, with half the rows
            return ()
        return ("weight_scale", scale_2_role)

    def tensor_scale(self, linear: Linear) -> TensorInfo | None:
        return linear.weight_scale_2

    def label(self, linear: Linear, declared: str) -> str:
        if linear.pre_quant_scale or declared == AWQ_LABEL:
            return AWQ_LABEL
        return WEIGHT_ONLY_LABEL if is_weight_only(linear, declared) else LABEL

    def label_of_scheme(self, scheme: Scheme) -> str | None:
        if scheme["weights"].get("group_size") != GROUP:
            return None
        return LABEL if scheme.get("input_activations") else WEIGHT_ONLY_LABEL

    def scheme(self, label: str, group: int | None) -> Scheme:
        scheme = super().scheme(label, group)
        return scheme if label == WEIGHT_ONLY_LABEL else scheme | {"input_activations": scheme["weights"]}

    def compressed_scheme(self, linear: Linear, scheme: Scheme) -> Scheme:
        scheme = {key: numbers | {"strategy": "tensor_group"} for key, numbers in scheme.items()}
        if "input_activations" in scheme:
            scheme["input_activations"]["dynamic"] = "local"
        return scheme | {"format": "nvfp4-pack-quantized"}


FORMAT = Nvfp4()
