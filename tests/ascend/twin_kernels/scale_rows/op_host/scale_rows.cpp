#include "../op_kernel/scale_rows_tiling.h"
#include "register/op_def_registry.h"
#include "tiling/platform/platform_ascendc.h"

static ge::graphStatus Tile(gert::TilingContext* context)
{
    platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    uint64_t bytes;
    platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, bytes);
    const gert::Shape& x = context->GetInputShape(0)->GetStorageShape();
    auto* t = context->GetTilingData<ScaleRowsTilingData>();
    t->rows = x.GetDim(0);
    t->columns = x.GetDim(1);
    t->tile = (bytes - 256) / 20 / 64 * 64;
    context->GetWorkspaceSizes(1)[0] = 0;
    context->SetBlockDim(platform.GetCoreNumAiv());
    return ge::GRAPH_SUCCESS;
}

static ge::graphStatus InferShape(gert::InferShapeContext* context)
{
    *context->GetOutputShape(0) = *context->GetInputShape(0);
    return ge::GRAPH_SUCCESS;
}

static ge::graphStatus InferDataType(gert::InferDataTypeContext* context)
{
    return context->SetOutputDataType(0, context->GetInputDataType(1));
}

namespace ops {
class ScaleRows : public OpDef {
public:
    explicit ScaleRows(const char* name) : OpDef(name)
    {
        Input("x").ParamType(REQUIRED).DataType({ge::DT_FLOAT16}).Format({ge::FORMAT_ND});
        Input("gain").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        Output("y").ParamType(REQUIRED).DataType({ge::DT_FLOAT}).Format({ge::FORMAT_ND});
        SetInferShape(InferShape).SetInferDataType(InferDataType);
        AICore().SetTiling(Tile).AddConfig("ascend910b");
    }
};
OP_ADD(ScaleRows);
}
