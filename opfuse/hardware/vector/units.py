"""What Ascend C offers on each family, as Huawei's API pages list it."""

from dataclasses import dataclass

from opfuse.chip_families import Family


@dataclass(frozen=True)
class Unit:
    # The family's name in an OpDef, and one of its chips as msopgen spells it.
    config: str
    compute_unit: str
    # Select overwrites the unified buffer above this.
    safe_ub_bytes: int = 184 * 1024
    has_bfloat16: bool = True
    # DataCopyPad, which copies any number of bytes. Without it, a copy is whole blocks.
    has_padded_copy: bool = True
    # A Cast from float to float, which rounds to an integer.
    has_rounding_cast: bool = True
    # Sin, Cos, Erf, Power and Broadcast.
    has_library: bool = True
    # The tensors of temporary space that Power can use.
    power_tmp: int = 5
    takes_onnx_plugins: bool = True


UNITS = {
    Family.A2: Unit("ascend910b", "ascend910b1"),
    Family.A3: Unit("ascend910_93", "ascend910_9391", takes_onnx_plugins=False),
    Family.INFERENCE: Unit(
        "ascend310p",
        "ascend310p3",
        safe_ub_bytes=248 * 1024,
        has_bfloat16=False,
        has_padded_copy=False,
        has_rounding_cast=False,
        power_tmp=6,
    ),
    Family.EDGE: Unit("ascend310b", "ascend310b1", has_library=False),
}
