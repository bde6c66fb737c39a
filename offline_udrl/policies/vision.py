"""From images to features, which join a state's other numbers. The rest of a method never meets a pixel."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offline_udrl.data.dataset import Dataset
from offline_udrl.policies.spec import PolicySpec

Shape = tuple[int, int, int]  # channels, height and width


class SmallCNN(nn.Sequential):
    """The three convolutions of Mnih et al. (2015) and a linear layer, whose 256 outputs are normalised."""

    def __init__(self, shape: Shape) -> None:
        channels, *sides = shape
        padding = 2 * (min(sides) < 36)  # without it, nothing would be left of so small an image
        area = math.prod(((side + 2 * padding - 8) // 4 - 3) // 2 - 1 for side in sides)
        super().__init__(
            *(nn.Conv2d(channels, 32, 8, 4, padding), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, 4, 2), nn.ReLU(inplace=True)),
            *(nn.Conv2d(64, 64, 3), nn.ReLU(inplace=True)),
            *(nn.Flatten(), nn.Linear(64 * area, 256), nn.LayerNorm(256)),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, stacks: Tensor) -> Tensor:
        """Left to itself, the first layer would reorder its input twice: going forward and going back."""
        return super().forward(stacks.contiguous(memory_format=torch.channels_last))


class ImageEncoder(nn.Module):
    """One image's encoder. It is given stacks of frames less the data's mean frame, at unit deviation."""

    mean: Tensor
    gain: Tensor

    def __init__(self, frame: Shape, count: int, encoder: Callable[[Shape], nn.Module]) -> None:
        super().__init__()
        self.frame, self.stack = frame, (count * frame[0], *frame[1:])
        self.register_buffer("mean", torch.zeros(self.stack))
        self.register_buffer("gain", torch.ones(()))
        self.encoder = encoder(self.stack)
        with torch.no_grad():
            features = self.encoder.eval()(torch.zeros(2, *self.stack))
        self.encoder.train()
        if features.ndim != 2:
            raise ValueError(f"the `encoder` gave a tensor of shape {tuple(features.shape)}, not (batch, features).")
        self.width = features.shape[1]

    def fit(self, frames: np.ndarray) -> None:
        sample = torch.from_numpy(frames).float()
        mean = sample.mean(0).round()  # whole numbers, so that bf16 takes them off exactly
        self.mean.copy_(mean.repeat(self.stack[0] // self.frame[0], 1, 1))
        self.gain.fill_(1 / max(1.0, float(sample.sub_(mean).square_().mean().sqrt())))

    def forward(self, pixels: Tensor) -> Tensor:
        device = self.mean.device
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32
        stacks = pixels.to(device).reshape(-1, *self.stack).to(dtype, copy=True)
        return self.encoder(stacks.sub_(self.mean.to(dtype)).mul_(self.gain)).float()


class Vision(nn.Module):
    def __init__(self, design: PolicySpec, encoder: Callable[[Shape], nn.Module]) -> None:
        super().__init__()
        self.count, self.sizes = design.frames, [math.prod(image.frame_shape) for image in design.layout.images]
        encoders = [ImageEncoder(image.frame_shape, design.frames, encoder) for image in design.layout.images]
        self.encoders, self.width = nn.ModuleList(encoders), sum(image_encoder.width for image_encoder in encoders)
        self.memory = 1 + (self.count - 1) * sum(self.sizes)  # whether the episode has begun, and its last frames

    def fit(self, data: Dataset) -> None:
        """Fit each encoder's normaliser to a sample of the frames of `data`, a result of `Dataset.with_history`."""
        rows = np.sort(np.random.default_rng(0).integers(len(data), size=min(1000, 2**25 // max(self.sizes))))
        frame_indices = data.observations[rows, data.info.layout.width + self.count - 1 :: self.count].astype(int)
        for image_encoder, frames, indices in zip(self.encoders, data.frames, frame_indices.T, strict=True):
            image_encoder.fit(frames[indices])  # type: ignore[operator]

    def encode_stored_frames(self, states: Tensor, frames: Sequence[np.ndarray]) -> Tensor:
        """In training, states end in the numbers of their `frames`. This fetches those, and puts features there."""
        first = states.shape[-1] - len(self.encoders) * self.count
        frame_indices = states[..., first:].reshape(-1, len(self.encoders), self.count).long().cpu().numpy()
        features = []
        for index, (image_encoder, image_frames) in enumerate(zip(self.encoders, frames, strict=True)):
            pixels = torch.from_numpy(image_frames.take(frame_indices[:, index], axis=0))
            features.append(image_encoder(pixels).view(*states.shape[:-1], -1))
        return torch.cat([states[..., :first], *features], dim=-1)

    def forward(self, pixels: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """In a rollout: the features of the newest `pixels` and those before them, and the next memory."""
        begun, newest = memory[:, :1, None] > 0, pixels.float()[:, None]
        earlier = memory[:, 1:].unflatten(1, (self.count - 1, sum(self.sizes)))
        stacks = torch.cat([torch.where(begun, earlier, newest), newest], dim=1)
        image_stacks = stacks.split(self.sizes, dim=2)
        features = [encoder(stack) for encoder, stack in zip(self.encoders, image_stacks, strict=True)]
        return torch.cat(features, dim=1), torch.cat([torch.ones_like(memory[:, :1]), stacks[:, 1:].flatten(1)], dim=1)
