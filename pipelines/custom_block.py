"""A block of your own, in plain PyTorch: `python pipelines/custom_block.py`."""

import torch
from torch import nn
from torch.nn import functional as F

import sd_npu


@sd_npu.compile
class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation, self.qkv = nn.Linear(width, 3 * width), nn.Linear(width, 3 * width)
        self.norm_q, self.norm_k = nn.RMSNorm(width // heads, 1e-6), nn.RMSNorm(width // heads, 1e-6)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor, condition: torch.Tensor) -> torch.Tensor:
        shift, scale, gate = self.modulation(condition)[:, None].chunk(3, -1)
        h = F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        q, k, v = self.qkv(h).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(self.norm_q(q), self.norm_k(k), v).transpose(1, 2).flatten(2)
        return x + gate * self.down(F.gelu(self.up(h), approximate="tanh"))


@torch.no_grad()  # with gradients, the block runs as it is written
def main() -> None:
    card = torch.accelerator.current_accelerator(check_available=True)  # an NPU, a GPU or None
    block = Block(width=256, heads=4).to(card or "cpu", torch.bfloat16 if card else torch.float32)
    like = block.qkv.weight
    block(torch.randn(1, 64, 256).to(like), torch.randn(1, 256).to(like))
    print(sd_npu.report(block))


if __name__ == "__main__":
    main()
