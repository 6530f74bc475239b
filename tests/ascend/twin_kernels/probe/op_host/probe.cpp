// The length of x picks a mistake on the host. Its tiling data has the macro form.
#include "register/op_def_registry.h"
#include "register/tilingdata_base.h"
#include "tiling/tiling_api.h"

namespace optiling {
BEGIN_TILING_DATA_DEF(ProbeData)
TILING_DATA_FIELD_DEF(uint8_t, small);
TILING_DATA_FIELD_DEF_ARR(uint32_t, 6, tmp);
TILING_DATA_FIELD_DEF(float, slope);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(Probe, ProbeData)

static ge::graphStatus TilingFunc(gert::TilingContext* context)
{
    platform_ascendc::PlatformAscendC platform(context->GetPlatformInfo());
    const int64_t length = context->GetInputShape(0)->GetStorageShape().GetDim(0);
    if (length == 1) return ge::GRAPH_FAILED;
    if (length == 2) return ge::GRAPH_SUCCESS;
    if (length == 3) context->SetBlockDim(0);
    if (length == 4) context->GetInputShape(0)->GetStorageShape().GetDim(1);
    uint32_t tmp[6];
    const ge::Shape shape({1024}), one({1});
    AscendC::GetErfMaxMinTmpSize(shape, 4, false, tmp[0], tmp[1]);
    AscendC::GetPowerMaxMinTmpSize(shape, one, false, 4, false, tmp[2], tmp[3]);
    AscendC::GetRoundMaxMinTmpSize(platform, shape, 2, false, tmp[4], tmp[5]);
    ProbeData data;
    data.set_small(7);
    data.set_tmp(tmp);
    data.set_slope(*context->GetAttrs()->GetAttrPointer<float>(0));
    data.SaveToBuffer(context->GetRawTilingData()->GetData(), context->GetRawTilingData()->GetCapacity());
    if (length != 5) context->GetRawTilingData()->SetDataSize(data.GetDataSize());
    context->GetWorkspaceSizes(1)[0] = platform.GetLibApiWorkSpaceSize() + 1024;
    context->SetTilingKey(3);
    context->SetBlockDim(platform.GetCoreNumAiv());
    return ge::GRAPH_SUCCESS;
}
}  // namespace optiling

static ge::graphStatus InferShape(gert::InferShapeContext* context)
{
    const gert::Shape* x = context->GetInputShape(0);
    if (x->GetDim(0) != 6) *context->GetOutputShape(0) = *x;
    if (x->GetDim(0) == 7) context->GetOutputShape(0)->SetDim(0, 70);
    return x->GetDim(0) == 8 ? ge::GRAPH_FAILED : ge::GRAPH_SUCCESS;
}

static ge::graphStatus InferDataType(gert::InferDataTypeContext* context)
{
    return context->SetOutputDataType(0, context->GetInputDataType(0));
}

namespace ops {
class Probe : public OpDef {
public:
    explicit Probe(const char* name) : OpDef(name)
    {
        Input("x").DataType({ge::DT_FLOAT, ge::DT_FLOAT16}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Input("line").DataType({ge::DT_INT32, ge::DT_INT32}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Output("y").DataType({ge::DT_FLOAT, ge::DT_BF16}).Format({ge::FORMAT_ND, ge::FORMAT_ND});
        Attr("slope").AttrType(OPTIONAL).Float(0.125f);
        SetInferShape(InferShape).SetInferDataType(InferDataType);
        AICore().SetTiling(optiling::TilingFunc);
        AICore().AddConfig("ascend910b").AddConfig("ascend310p").AddConfig("ascend310b");
    }
};
OP_ADD(Probe);
}  // namespace ops
