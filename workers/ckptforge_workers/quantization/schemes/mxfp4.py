"""gpt-oss's experts: 4-bit floats with a power of two for each 32, stored `[out, in]` for a weight of `[in, out]`."""

from ckptforge_workers.quantization.layers import Decoded, Layer
from ckptforge_workers.quantization.unpacking import by_expert, e2m1, scaled, unpacked_down
from ckptforge_workers.tensors import LazyTensor, dtypes, reshape

_GROUP = 32


def decode(layer: Layer, _: object) -> Decoded:
    blocks, scales = layer.part("blocks"), layer.part("scales")
    is_stack = blocks.dtype == dtypes.uint8 and scales.ndim == 3 and scales.numel > 1
    layer.require(is_stack, "its blocks are not bytes for each expert")
    layer.require_shape("blocks", blocks, *scales.shape, _GROUP // 2)
    _, outputs, groups = scales.shape

    def expert(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
        pairs = layer.transposed(reshape(blocks, (outputs, groups * _GROUP // 2)))
        return scaled(layer, e2m1(unpacked_down(pairs, 4, groups * _GROUP)), layer.transposed(scales), (_GROUP, 1))

    return Decoded(by_expert(layer, expert, blocks, scales), "mxfp4")
