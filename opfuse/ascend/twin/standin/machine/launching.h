// One call of the operator: its definition, inference and tiling, and then each core in turn.
#pragma once
#include "global_memory.h"
#include "host.h"
#include "queues.h"

namespace twin {

// Of the OpDef's dtype combinations, those that suit these tensors: one bit each.
static uint64_t check_declared(List<ops::OpParamDef>& declared, List<Tensor>& tensors, const char* kind, uint64_t absent) {
    size_t slots = tensors.count + __builtin_popcountll(absent);
    REQUIRE(declared.count == slots, "definition", "it has %zu %ss, and operators.json has %zu", declared.count, kind, slots);
    uint64_t suitable = ~uint64_t(0);
    for (size_t index = 0, given = 0; index < slots; index++) {
        ops::OpParamDef& each = declared.items[index];
        if (absent >> index & 1) {
            REQUIRE(each.twin_is_optional, "definition", "%s must be OPTIONAL, since a call leaves it out", each.twin_name);
            continue;
        }
        Tensor& tensor = tensors.items[given++];
        REQUIRE(!strcmp(each.twin_name, tensor.name), "definition", "%s %zu is %s, and operators.json has %s", kind, index,
                each.twin_name, tensor.name);
        size_t count = definition.inputs.items[0].twin_type_count;
        bool formats_match = each.twin_format_count == count &&
                             (!each.twin_unknown_format_count || each.twin_unknown_format_count == count);
        REQUIRE(each.twin_type_count == count && formats_match, "definition",
                "%s needs as many dtypes and formats as the first input has dtypes", tensor.name);
        uint64_t matching = 0;
        for (size_t at = 0; at < count; at++) matching |= uint64_t(Type(each.twin_types[at]) == tensor.type()) << at;
        REQUIRE(matching, "definition", "%s cannot be %s", tensor.name, kTypeNames[tensor.type()]);
        suitable &= matching;
    }
    return suitable;
}

static void bind_attributes() {
    for (size_t index = 0; index < definition.attributes.count; index++) {
        definition.values.twin_values[index] = definition.attributes.items[index].twin_default;
    }
    for (size_t index = 0; index < attributes.count; index++) {
        Attribute& given = attributes.items[index];
        ops::OpAttrDef* declared = definition.attributes.find(index);
        REQUIRE(declared && !strcmp(declared->twin_name, given.name) && !strcmp(declared->twin_kind, given.kind),
                "definition", "attribute %zu must be the %s %s", index, given.kind, given.name);
        definition.values.twin_values[index] = given.value;
    }
}

static void check_definition(const char* type) {
    REQUIRE(define_operator, "definition", "the host source has no OP_ADD");
    define_operator();
    REQUIRE(!strcmp(definition.type, type), "definition", "it defines %s, not %s", definition.type, type);
    REQUIRE(check_declared(definition.inputs, inputs, "input", absent_inputs) &
                check_declared(definition.outputs, outputs, "output", 0),
            "definition", "no combination of its dtypes is the expression's");
    bind_attributes();
    REQUIRE(definition.tile && definition.infer_shape && definition.infer_type, "definition",
            "it needs SetTiling, SetInferShape and SetInferDataType");
    REQUIRE(definition.has_chip, "definition", "%s needs AddConfig(\"%s\")", chip.name, chip_config());
}

struct ShapeText {
    char text[24 * kMaxRank] = "";
    explicit ShapeText(const gert::Shape& shape) {
        for (size_t axis = 0, used = 0; axis < shape.GetDimNum(); axis++) {
            used += snprintf(text + used, sizeof(text) - used, axis ? ", %ld" : "%ld", long(shape.GetDim(axis)));
        }
    }
};

// The host's functions have no line of their own here, so a fault names their file.
static void enter_host(const char* function) { enter(function, Site(definition.site.file, 0)); }

static void check_inference() {
    constexpr int64_t kUnset = -7777;
    for (size_t index = 0; index < outputs.count; index++) {
        for (size_t axis = 0; axis < kMaxRank; axis++) outputs.items[index].inferred_shape.SetDim(axis, kUnset);
        outputs.items[index].inferred_shape.SetDimNum(1);
    }
    gert::InferShapeContext shapes;
    gert::InferDataTypeContext types;
    enter_host("InferDataType");
    REQUIRE(definition.infer_type(&types) == GRAPH_SUCCESS, "inference", "it returns GRAPH_FAILED");
    enter_host("InferShape");
    REQUIRE(definition.infer_shape(&shapes) == GRAPH_SUCCESS, "inference", "it returns GRAPH_FAILED");
    for (size_t index = 0; index < outputs.count; index++) {
        Tensor& output = outputs.items[index];
        enter_host("InferShape");
        REQUIRE(output.inferred_shape != gert::Shape{kUnset}, "inference", "it gives %s no shape", output.name);
        REQUIRE(output.inferred_shape == output.shape.twin_shape, "inference", "it gives %s the shape [%s], not [%s]",
                output.name, ShapeText(output.inferred_shape).text, ShapeText(output.shape.twin_shape).text);
        enter_host("InferDataType");
        REQUIRE(Type(output.inferred_type) == output.type(), "inference", "it makes %s %s, not %s", output.name,
                kTypeNames[output.inferred_type], kTypeNames[output.type()]);
    }
}

static void run_tiling() {
    gert::TilingContext context;
    memset(launch.data.twin_bytes, kGarbage, kTilingCapacity);
    enter_host("TilingFunc");
    bool is_served = definition.tile(&context) == GRAPH_SUCCESS;
    enter_host("TilingFunc");
    REQUIRE(is_served, "tiling", "it returns GRAPH_FAILED for a call that the operator must serve");
    REQUIRE(launch.cores, "tiling", "it does not call SetBlockDim");
    REQUIRE(launch.data.twin_size <= kTilingCapacity, "tiling", "the tiling data is larger than its capacity");
}

int64_t core_index() { return current_core; }
int64_t core_count() { return launch.cores; }
uint64_t tiling_key() { return launch.key; }
uint8_t* user_workspace(uint8_t* workspace) { return workspace + system_workspace(); }

void read_tiling(void* into, const void* tiling, size_t size, Site at) {
    enter("GET_TILING_DATA", at);
    REQUIRE(tiling == launch.data.twin_bytes, "tiling", "this is not the entry's last argument");
    REQUIRE(size <= launch.data.twin_size, "tiling", "it reads %zu bytes, and the host wrote %zu", size,
            launch.data.twin_size);
    memcpy(into, tiling, size);
}

// The regions are the inputs and the outputs, in order.
static void run_cores(const char* kernel_file) {
    int tensor_count = region_count;
    uint8_t* arguments[2 * kMaxTensors + 2];
    add_region("the workspace", UInt8, launch.workspace, true);
    int count = 0;
    for (int index = 0; index < region_count; index++) {
        while (is_absent(count)) arguments[count++] = nullptr;
        arguments[count++] = regions[index].bytes;
    }
    arguments[count] = launch.data.twin_bytes;
    int slots = count - 1;
    Site whole_file(kernel_file, 0);
    enter("", whole_file);
    REQUIRE(entry_argument_count() == slots + 2 || entry_argument_count() == slots, "definition",
            "the entry takes %d arguments, not %d tensors, the workspace and the tiling", entry_argument_count(), slots);
    for (current_core = 0; current_core < launch.cores; current_core++) {
        order = {};
        enter("", whole_file);
        call_entry(arguments);
        close_pipe();
        require_no_flag_left();
    }
    current_core = -1;
    enter("", whole_file);
    for (int index = inputs.count; index < tensor_count; index++) require_all_written(regions[index]);
}

}  // namespace twin
