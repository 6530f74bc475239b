"""The C++ source of the plugin that maps an ONNX node to an Ascend operator in `atc --framework=5`."""

from opfuse.core.operator import Attribute, Operator

# Each attribute type's C++ type, and how to read it from ATC's JSON.
_TYPES = {
    "bool": ("bool", 'attribute.value("i", int64_t{0}) != 0'),
    "int": ("int64_t", 'attribute.value("i", int64_t{0})'),
    "float": ("float", 'std::stof(attribute.value("f", std::string("0")))'),
    "string": ("std::string", 'attribute.value("s", std::string())'),
    "list_int": ("std::vector<int64_t>", 'attribute.value("ints", std::vector<int64_t>())'),
    "list_float": ("std::vector<float>", 'attribute.value("floats", std::vector<float>())'),
}


def _literal(value: object) -> str:
    if isinstance(value, str):
        return '"' + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in value.encode()) + '"'
    return str(value).lower().replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def _default(attribute: Attribute) -> str:
    c_type, default = _TYPES[attribute.kind][0], attribute.default
    value = (
        f"{c_type}{{{', '.join(map(_literal, default))}}}"
        if isinstance(default, tuple)
        else f"static_cast<{c_type}>({_literal(default)})"
    )
    return f'  target.SetAttr("{attribute.name}", {value});\n'


def _reader(attribute: Attribute) -> str:
    name, value = attribute.name, _TYPES[attribute.kind][1]
    return f'    if (name == "{name}") target.SetAttr("{name}", {value});\n'


def source(operator: Operator, opsets: list[int]) -> str:
    name = operator.name
    keys = ",\n".join(f'        ge::AscendString("ai.onnx::{opset}::{name}")' for opset in opsets)
    return f"""// Maps the ONNX node {name} to Ascend's operator. It has not been built against CANN.
// Put this file in framework/onnx_plugin/ of an msopgen project. It needs nlohmann's JSON header.
#include <cstdint>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "register/register.h"

namespace domi {{

static Status Parse{name}(const ge::Operator& source, ge::Operator& target) {{
{"".join(map(_default, operator.attributes))}
  // A node without attributes has no such text.
  ge::AscendString text;
  if (source.GetAttr("attribute", text) != ge::GRAPH_SUCCESS) return SUCCESS;
  const nlohmann::json node = nlohmann::json::parse(text.GetString(), nullptr, false);
  if (!node.is_object()) return FAILED;

  // ATC leaves out a value of zero, so an attribute without one is 0, not its default.
  for (const nlohmann::json& attribute : node.value("attribute", nlohmann::json::array())) {{
    const std::string name = attribute.value("name", std::string());
{"".join(map(_reader, operator.attributes))}  }}
  return SUCCESS;
}}

REGISTER_CUSTOM_OP("{name}")
    .FrameworkType(ONNX)
    .OriginOpType(std::vector<ge::AscendString>{{
{keys}}})
    .ParseParamsByOperatorFn(Parse{name})
    .ImplyType(ImplyType::TVM);

}}  // namespace domi
"""
