"""Stock PyTorch functions with index arithmetic of their own, for `fuzz` to search. Run alone, it lists them.

kernelproof fuzz $(python benchmarks/stock_layers.py) --backend torch --for 5m
"""

import os

import torch
from torch.nn import functional

import kernelproof

SIZES = {"n": 9, "c": 6, "d": 5, "h": 9, "w": 11}


def layer(reference, axes, *, free="n,c", backward=True, **others):
    inputs = {"x": f"f32[{axes}]", **others}
    sizes = {name: SIZES[name] for name in axes.split(",")}
    return kernelproof.define(reference, inputs=inputs, sizes=sizes, free=free.split(","), backward=backward)


def resized(mode, **keywords):
    return lambda x: functional.interpolate(x, scale_factor=1.5, mode=mode, **keywords)


def padded(mode, axes):
    return lambda x: functional.pad(x, (1, 2) * axes, mode)


LINES, IMAGES, VOLUMES = "n,c,w", "n,c,h,w", "n,c,d,h,w"

max_pool2d = layer(lambda x: functional.max_pool2d(x, 3, 2, 1), IMAGES)
max_pool3d = layer(lambda x: functional.max_pool3d(x, 2, ceil_mode=True), VOLUMES)
avg_pool2d = layer(lambda x: functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGES)
avg_pool3d = layer(lambda x: functional.avg_pool3d(x, 2, 1), VOLUMES)
adaptive_avg_pool2d = layer(lambda x: functional.adaptive_avg_pool2d(x, (3, 5)), IMAGES)
adaptive_avg_pool3d = layer(lambda x: functional.adaptive_avg_pool3d(x, (2, 3, 5)), VOLUMES)
adaptive_max_pool2d = layer(lambda x: functional.adaptive_max_pool2d(x, (3, 5)), IMAGES)
adaptive_max_pool3d = layer(lambda x: functional.adaptive_max_pool3d(x, (2, 3, 5)), VOLUMES)
nearest1d = layer(resized("nearest"), LINES)
nearest2d = layer(resized("nearest"), IMAGES)
nearest3d = layer(resized("nearest"), VOLUMES)
linear1d = layer(resized("linear"), LINES)
bilinear = layer(resized("bilinear"), IMAGES)
bicubic = layer(resized("bicubic"), IMAGES)
trilinear = layer(resized("trilinear"), VOLUMES)
reflect1d = layer(padded("reflect", 1), LINES)
reflect2d = layer(padded("reflect", 2), IMAGES)
reflect3d = layer(padded("reflect", 3), VOLUMES)
replicate1d = layer(padded("replicate", 1), LINES)
replicate2d = layer(padded("replicate", 2), IMAGES)
replicate3d = layer(padded("replicate", 3), VOLUMES)
unfold = layer(lambda x: functional.unfold(x, 2, padding=1), IMAGES, free="n")
instance_norm = layer(functional.instance_norm, IMAGES)
prelu = layer(functional.prelu, IMAGES, free="n", slope="f32[c]")
softmax_across = layer(lambda x: x.softmax(1), LINES, free="n,w")
log_softmax_across = layer(lambda x: x.log_softmax(1), LINES, free="n,w")
cumsum_across = layer(lambda x: x.cumsum(1), LINES, free="n,w")
cummax_across = layer(lambda x: x.cummax(1).values, LINES, free="n,w")
cummax = layer(lambda x: x.cummax(-1).values, LINES)
logcumsumexp = layer(lambda x: x.logcumsumexp(-1), LINES)
sort = layer(lambda x: x.sort(-1).values, LINES, backward=False)
sort_across = layer(lambda x: x.sort(1).values, LINES, free="n,w", backward=False)
topk = layer(lambda x: x.topk(2).values, LINES, backward=False)
kthvalue = layer(lambda x: x.kthvalue(2).values, LINES, backward=False)
median = layer(lambda x: x.median(-1).values, LINES, backward=False)
aminmax_across = layer(lambda x: tuple(x.aminmax(dim=1)), LINES, free="n,w", backward=False)
triu = layer(lambda x: x.triu(1), IMAGES)
roll = layer(lambda x: x.roll(3, -1), LINES)
flip = layer(lambda x: x.flip(-1), LINES)
cat = layer(lambda x: torch.cat([x, x, x], 1), LINES, free="n,w")
gather = layer(lambda x, index: x.gather(-1, index), LINES, index="i64[n,c,4] 0..w-1")
index_select = layer(lambda x, index: x.index_select(1, index), LINES, free="n,w", index="i64[5] 0..c-1")
nll_loss2d = layer(
    lambda x, target: functional.nll_loss(x, target, reduction="none"), IMAGES, free="n", target="i64[n,h,w] 0..c-1"
)
cdist = layer(lambda x, y: torch.cdist(x, y, p=1), LINES, free="n", y="f32[n,4,w]")

if __name__ == "__main__":
    for name in [name for name, value in globals().items() if isinstance(value, type(cat))]:
        print(f"{os.path.relpath(__file__)}:{name}")
