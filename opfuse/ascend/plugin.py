"""The C++ source of the plugin that maps an ONNX node to an Ascend operator in `atc --framework=5`."""

from opfuse.ascend.manifest import C_TYPES
from opfuse.core.operator import Attribute, Operator

_READERS = {
    bool: 'attribute.value("i", int64_t{0}) != 0',
    int: 'attribute.value("i", int64_t{0})',
    float: 'std::stof(attribute.value("f", std::string("0")))',
}


def _default(attribute: Attribute) -> str:
    c_type = C_TYPES[type(attribute.default)]
    return f'  target.SetAttr("{attribute.name}", static_cast<{c_type}>({str(attribute.default).lower()}));\n'


def _reader(attribute: Attribute) -> str:
    name, value = attribute.name, _READERS[type(attribute.default)]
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
