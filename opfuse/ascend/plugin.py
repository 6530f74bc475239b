"""The C++ source of the plugin that maps an ONNX node to an Ascend operator in `atc --framework=5`."""

from opfuse.core.operators.operator import Attribute, Operator

# Each attribute type's C++ type, and how to read it from ATC's JSON.
_TYPES = {
    "bool": ("bool", 'attribute.value("i", int64_t{0}) != 0'),
    "int": ("int64_t", 'attribute.value("i", int64_t{0})'),
    "float": ("float", 'OpfuseFloat(attribute.value("f", nlohmann::json(0)))'),
    "string": ("std::string", 'attribute.value("s", std::string())'),
    "list_int": ("std::vector<int64_t>", 'attribute.value("ints", std::vector<int64_t>())'),
    "list_float": ("std::vector<float>", 'OpfuseFloats(attribute.value("floats", nlohmann::json::array()))'),
}

_BUILD_ALONE = """\
// Build it alone, in this folder, after sourcing CANN's set_env.sh. This recipe is unconfirmed.
//   mkdir -p parsers/framework/onnx
//   c++ -std=c++17 -fPIC -D_GLIBCXX_USE_CXX11_ABI=0 -I"$ASCEND_HOME_PATH/include" -c *_plugin.cc
//   c++ -shared *_plugin.o -L"$ASCEND_HOME_PATH/lib64" -lregister -lgraph -o libcust_onnx_parsers.so
//   mv libcust_onnx_parsers.so parsers/framework/onnx/
//   export ASCEND_CUSTOM_OPP_PATH="$PWD/parsers${ASCEND_CUSTOM_OPP_PATH:+:$ASCEND_CUSTOM_OPP_PATH}"
//   ./compile.sh fused"""


def _how_to_install(operator: Operator) -> str:
    if not operator.is_huaweis:
        return "// Put this file in framework/onnx_plugin/ of the msopgen project that holds your kernel."
    return (
        f"// Warning: do not install an msopgen project for {operator.name}. Its empty kernel would replace\n"
        f"// Huawei's own {operator.name} for every model. Only this plugin is needed.\n{_BUILD_ALONE}"
    )


def literal(value: object) -> str:
    if isinstance(value, str):
        return '"' + "".join(chr(b) if bytes([b]).isalnum() else f"\\{b:03o}" for b in value.encode()) + '"'
    return str(value).lower().replace("inf", "__builtin_inf()").replace("nan", '__builtin_nan("")')


def _default(attribute: Attribute) -> str:
    c_type, default = _TYPES[attribute.kind][0], attribute.default
    value = (
        f"{c_type}{{{', '.join(map(literal, default))}}}"
        if isinstance(default, tuple)
        else f"static_cast<{c_type}>({literal(default)})"
    )
    return f'  target.SetAttr("{attribute.name}", {value});\n'


def _reader(attribute: Attribute) -> str:
    name, value = attribute.name, _TYPES[attribute.kind][1]
    return f'      if (name == "{name}") target.SetAttr("{name}", {value});\n'


def source(operator: Operator, opsets: list[int]) -> str:
    name = operator.name
    keys = ",\n".join(f'        ge::AscendString("ai.onnx::{opset}::{name}")' for opset in opsets)
    return f"""// Maps the ONNX node {name} to Ascend's operator. It has not been built against CANN.
// It needs nlohmann's JSON header.
{_how_to_install(operator)}
#include <cstdint>
#include <cstdlib>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "register/register.h"

namespace domi {{

// ATC writes a float as text if that takes nine characters or fewer, and otherwise as a number.
inline float OpfuseFloat(const nlohmann::json& item) {{
  return item.is_string() ? std::strtof(item.get<std::string>().c_str(), nullptr) : item.get<float>();
}}

inline std::vector<float> OpfuseFloats(const nlohmann::json& items) {{
  std::vector<float> values;
  for (const nlohmann::json& item : items) values.push_back(OpfuseFloat(item));
  return values;
}}

static Status Parse{name}(const ge::Operator& source, ge::Operator& target) {{
{"".join(map(_default, operator.attributes))}
  // A node without attributes has no such text.
  ge::AscendString text;
  if (source.GetAttr("attribute", text) != ge::GRAPH_SUCCESS) return SUCCESS;
  try {{
    const nlohmann::json node = nlohmann::json::parse(text.GetString());
    // ATC leaves out a value of zero, so an attribute without one is 0, not its default.
    for (const nlohmann::json& attribute : node.value("attribute", nlohmann::json::array())) {{
      const std::string name = attribute.value("name", std::string());
{"".join(map(_reader, operator.attributes))}    }}
  }} catch (const nlohmann::json::exception&) {{
    return FAILED;
  }}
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
