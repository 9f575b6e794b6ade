"""Every way of quantizing that is read, by its `quant_method`, and every one that is written, by its `scheme`."""

from ckptforge_workers.quantization.schemes import bitsandbytes, compressed_tensors, fp8, gptq, mxfp4
from ckptforge_workers.quantization.schemes.records import Method, Scheme

METHODS = {
    "bitsandbytes": Method(
        dict,
        bitsandbytes.decode,
        signs=("weight.absmax", "weight.quant_map", "weight.nested_absmax", *bitsandbytes.STATES, "SCB"),
        notes=(*bitsandbytes.STATES, "weight.quant_map", "weight.nested_quant_map", "weight_format"),
        outputs_first=True,
    ),
    "compressed-tensors": Method(
        compressed_tensors.groups_of,
        compressed_tensors.decode,
        signs=("weight_packed", "weight_scale", "weight_shape"),
        notes=("weight_shape",),
    ),
    "fp8": Method(fp8.blocks_of_fp8, fp8.decode, signs=("weight_scale_inv", "weight_scale", "qscale_weight")),
    "modelopt": Method(fp8.blocks_of_modelopt, fp8.decode, signs=("weight_scale", "weight_scale_2")),
    "gptq": Method(gptq.gptq_settings, gptq.decode_gptq, signs=("qweight", "qzeros"), outputs_first=True),
    "awq": Method(gptq.awq_settings, gptq.decode_awq, signs=("qweight", "qzeros")),
    "mxfp4": Method(dict, mxfp4.decode, signs=("blocks", "scales")),
}

SCHEMES = {
    "fp8_dynamic": Scheme(
        fp8.encode_rows, compressed_tensors.declare_fp8_rows, least_kept_change=0.015, takes_subclasses=True
    ),
    "fp8_block": Scheme(
        fp8.encode_blocks, fp8.declare_blocks, least_kept_change=0.015, multiple_of=fp8.SIDE, splits_experts=False
    ),
    "nf4": Scheme(
        bitsandbytes.encode_nf4,
        bitsandbytes.declare_nf4,
        least_kept_change=0.06,
        takes_experts=False,
        takes_inputs_first=True,
        loads_as_stored=True,
        loads_cut_weights=True,
    ),
}
