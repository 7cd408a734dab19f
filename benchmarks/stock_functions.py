"""Stock PyTorch functions as defined problems, to count false alarms. Run alone, it lists them in three types.

python benchmarks/stock_functions.py > problems.txt
kernelproof run problems.txt --backend torch --backend torch-compile
"""

import os

import torch
from torch.nn import functional

import kernelproof

X, Y, W, B = {"x": "f32[rows,cols]"}, {"y": "f32[rows,cols]"}, {"w": "f32[cols]"}, {"b": "f32[cols]"}
IMAGES = {"x": "f32[rows,6,cols,10]"}
TARGET = {"target": "i64[rows] 0..cols-1 or -100"}
SHARES = {"y": "f32[rows,cols] 0.01..0.99"}


def stock(reference, inputs, cols=1031, backward=True):
    sizes = {"rows": 517, "cols": cols}
    return kernelproof.define(reference, inputs=inputs, sizes=sizes, free=["rows"], backward=backward)


def unreduced(loss):
    return lambda x, y: loss(x, y, reduction="none")


gelu = stock(functional.gelu, X)
gelu_tanh = stock(lambda x: functional.gelu(x, approximate="tanh"), X)
silu = stock(functional.silu, X)
mish = stock(functional.mish, X)
elu = stock(functional.elu, X)
softplus = stock(functional.softplus, X)
logsigmoid = stock(functional.logsigmoid, X)
hardswish = stock(functional.hardswish, X)
leaky_relu = stock(functional.leaky_relu, X)
tanh = stock(torch.tanh, X)
sigmoid = stock(torch.sigmoid, X)
erf = stock(torch.erf, X)
sin = stock(torch.sin, X)
rsqrt = stock(torch.rsqrt, {"x": "f32[rows,cols] positive"})
log1p = stock(torch.log1p, {"x": "f32[rows,cols] positive"})
atan2 = stock(torch.atan2, X | Y)
lerp = stock(torch.lerp, X | Y | {"share": "f32[cols] 0..1"})
addcmul = stock(torch.addcmul, X | Y | W)
glu = stock(functional.glu, {"x": "f32[rows,2*cols]"})
softmax = stock(lambda x: torch.softmax(x, -1), X)
log_softmax = stock(lambda x: torch.log_softmax(x, -1), X)
logsumexp = stock(lambda x: torch.logsumexp(x, -1), X)
total = stock(lambda x: x.sum(-1), X, cols=32771)
amax = stock(lambda x: x.amax(-1), X)
argmax = stock(lambda x: x.argmax(-1), X, backward=False)
cumsum = stock(lambda x: x.cumsum(-1), X)
var_mean = stock(lambda x: torch.var_mean(x, -1), X)
vector_norm = stock(lambda x: torch.linalg.vector_norm(x, dim=-1), X)
normalize = stock(functional.normalize, X)
cosine_similarity = stock(functional.cosine_similarity, X | Y)
layer_norm = stock(lambda x, w, b: functional.layer_norm(x, w.shape, w, b), X | W | B)
rms_norm = stock(lambda x, w: functional.rms_norm(x, w.shape, w, 1e-6), X | W)
group_norm = stock(lambda x: functional.group_norm(x, 2), IMAGES, cols=13)
cross_entropy = stock(unreduced(functional.cross_entropy), X | TARGET)
mse_loss = stock(unreduced(functional.mse_loss), X | Y)
huber_loss = stock(unreduced(functional.huber_loss), X | Y)
binary_cross_entropy = stock(unreduced(functional.binary_cross_entropy_with_logits), X | SHARES)
kl_div = stock(unreduced(functional.kl_div), X | SHARES)
embedding = stock(functional.embedding, {"ids": "i64[rows] 0..49", "table": "f32[50,cols]"}, cols=67)
linear = stock(functional.linear, X | {"w": "f32[67,cols]", "b": "f32[67]"}, cols=259)
conv2d = stock(functional.conv2d, IMAGES | {"w": "f32[5,6,3,3]", "b": "f32[5]"}, cols=13)
avg_pool2d = stock(lambda x: functional.avg_pool2d(x, 3, 2), IMAGES, cols=13)
interpolate = stock(lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"), IMAGES, cols=13)
attention = stock(functional.scaled_dot_product_attention, dict.fromkeys("qkv", "f32[rows,2,cols,16]"), cols=37)

if __name__ == "__main__":
    for name in [name for name, value in globals().items() if isinstance(value, type(gelu))]:
        for dtype in ("f32", "f16", "bf16"):
            print(f"{os.path.relpath(__file__)}:{name}:dtype={dtype}")
