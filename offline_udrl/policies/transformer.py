"""Decision Transformer's network: a causal transformer over (return-to-go, state, action) tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from offline_udrl.policies.spec import Sizes


def dropout(x: Tensor, rate: float) -> Tensor:
    """As torch's, with four 16-bit draws from each random word: drawing is most of its cost on a CPU."""
    if not rate:
        return x
    words = torch.empty(-(-x.numel() // 4), dtype=torch.int64, device=x.device).random_(-(2**63), None)
    keep_mask = words.view(torch.int16)[: x.numel()].view(x.shape) >= round(rate * 2**16) - 2**15
    return x * keep_mask.to(x.dtype).div_(1 - rate)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, positions: Tensor | None, rate: float) -> Tensor:
        """Compute the tokens at `positions`, shape (batch, k), or all of them if that is None."""
        normed = self.before_attention(x)
        key, value = self.key_value(normed).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None
        if positions is not None:
            mask = torch.arange(x.shape[1], device=x.device) <= positions[:, None, :, None]
            index = positions[..., None].expand(-1, -1, x.shape[-1])
            x, normed = x.gather(1, index), normed.gather(1, index)
        query = self.query(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        attended = functional.scaled_dot_product_attention(query, key, value, mask, rate, is_causal=mask is None)
        x = x + dropout(self.merge(attended.transpose(1, 2).flatten(2)), rate)
        return x + dropout(self.mlp(self.before_mlp(x).flatten(0, 1)).view_as(x), rate)


class Transformer(nn.Module):
    """Windows are padded on the right, where the causal mask already hides the padding from every real token."""

    def __init__(self, sizes: Sizes, width: int, layers: int, heads: int, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.embed_time = nn.Embedding(sizes.design.longest, width)
        self.embed_return, self.embed_state = nn.Linear(sizes.command, width), nn.Linear(sizes.state, width)
        self.embed_action = nn.Linear(sizes.action, width)
        self.first_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.out = nn.Linear(width, sizes.output)
        nn.init.normal_(self.embed_time.weight, std=0.02)

    def forward(
        self, state: Tensor, command: Tensor, previous_action: Tensor, time: Tensor, at: Tensor | None = None
    ) -> Tensor:
        """Windows of (batch, steps, ...) -> the outputs at each step, or only at the steps `at`, (batch, k)."""
        tokens = (self.embed_return(command), self.embed_state(state), self.embed_action(previous_action.roll(-1, 1)))
        x = torch.stack(tokens, dim=2) + self.embed_time(time)[:, :, None]
        rate = self.rate if self.training else 0.0
        x = dropout(self.first_norm(x.flatten(1, 2)[:, :-1]), rate)
        if at is None:
            at = torch.arange(time.shape[1], device=time.device).expand_as(time)
        for block in self.blocks:
            # Actions are read off the state tokens, so the last block computes no others.
            x = block(x, 3 * at + 1 if block is self.blocks[-1] else None, rate)
        return self.out(self.last_norm(x))
