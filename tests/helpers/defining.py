"""A short way to define a problem with rows and columns."""

import kernelproof

X = {"x": "f32[rows,cols]"}


def define(reference, inputs=X, free="rows", rows=300, cols=37, **options):
    sizes = {name: size for name, size in {"rows": rows, "cols": cols}.items() if name in str(inputs.values())}
    return kernelproof.define(reference, inputs=inputs, sizes=sizes, free=free, **options)
