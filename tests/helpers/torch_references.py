"""A function and a module that serve as references."""

import pytest

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


def rms_norm(x, weight, eps):
    return (x.float() * (x.float().square().mean(-1, True) + eps).rsqrt() * weight).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.linear(x).tanh())
