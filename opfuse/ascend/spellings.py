"""The words that ATC's single-op parser accepts, with the numbers that stand for them in file names."""

TYPES = {
    **{"float": 0, "float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int16": 6, "uint16": 7},
    **{"uint32": 8, "int64": 9, "uint64": 10, "double": 11, "bool": 12, "complex64": 16, "complex128": 17},
    **{"bfloat16": 27, "undefined": 28, "int4": 29, "uint1": 30, "complex32": 33, "hifloat8": 34},
    **{"float8_e5m2": 35, "float8_e4m3fn": 36, "hifloat4": 42},
}
# Common names that it refuses, though Huawei documents the first two.
TYPE_ALIASES = {
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp32": "float32",
    "float64": "double",
}

# Numbered by position. A dash is a format that the parser has no working name for.
_FORMAT_NAMES = """
    nchw nhwc nd nc1hwc0 fractal_z nc1c0hwpad nhwc1c0 fsr_nchw fractal_deconv c1hwnc0
    fractal_deconv_transpose fractal_deconv_sp_stride_trans nc1hwc0_c04 fractal_z_c04 chwn
    deconv_sp_stride8_trans hwcn nc1khkwhwc0 bn_weight filter_hwck
    lookup_lookups lookup_keys lookup_value lookup_output lookup_hits - md ndhwc - fractal_nz
    ncdhw dhwcn ndc1hwc0 fractal_z_3d cn nc dhwnc fractal_z_3d_transpose fractal_zn_lstm fractal_z_g reserved
"""
FORMATS = {name: number for number, name in enumerate(_FORMAT_NAMES.split()) if name != "-"}
FORMATS["undefined"] = FORMATS["reserved"]

ATTRIBUTE_TYPES = (
    *("bool", "int", "float", "string", "data_type"),
    *("list_bool", "list_int", "list_float", "list_string", "list_list_int"),
)
ENTRY_KEYS = ("op", "name", "input_desc", "output_desc", "attr", "compile_flag")
TENSOR_KEYS = (
    *("name", "format", "type", "shape", "shape_range", "origin_format", "origin_shape"),
    *("is_const", "const_value", "dynamic_input"),
)
