"""Made-up pictures, to widen the ranges that one example gives, and to measure on.

Noise has no shapes in it, and excites a vision network quite unlike a photo. These follow the dead
leaves model: overlapping shapes of every size, each with its own colour, shading and texture.
"""

from __future__ import annotations

import numpy as np

from graphq.ir import FLOAT, Array

_FEWEST_SHAPES, _MOST_SHAPES = 5, 400
_TEXTURES, _WOVEN_SHARE = 4, 0.4
_REACH = 2.5  # standard deviations
_UNLIKE = 4  # the whole picture's spread over one channel's
_MOST_COLOURS, _SMALLEST_SIDE = 4, 4


def is_picture(array: Array) -> bool:
    if array.dtype.kind != "f" or array.ndim != 4 or not np.isfinite(array).all():
        return False
    return bool(array.shape[1] <= _MOST_COLOURS and min(array.shape[2:]) >= _SMALLEST_SIDE)


def synthetic_image(like: Array, seed: int) -> Array:
    """Pictures with the shape, the mean and the spread of ``like``, and inside its range.

    A blank one tells no range, and is taken for standardised.
    """
    picture = _dead_leaves(np.random.default_rng(seed), *like.shape[1:]).clip(-_REACH, _REACH)
    if like.min() == like.max():
        return np.asarray(like + picture * max(1, abs(like).max() / _REACH), FLOAT)
    axes = _alike_axes(like)
    mean, spread, low, high = (
        summary(like, axes, keepdims=True) for summary in (np.mean, np.std, np.min, np.max)
    )
    # A photo may be dull, and yet show the range. The tails of noise are no such range.
    spread = np.maximum(spread, (high - low) / (3 * _REACH))
    return np.asarray((np.broadcast_to(picture, like.shape) * spread + mean).clip(low, high), FLOAT)


def _alike_axes(like: Array) -> tuple[int, ...]:
    """Colours share a range. Raw bands, such as a height and a temperature, each have their own."""
    spreads = like.std((0, 2, 3))
    unlike = ((spreads > 0) & (spreads * _UNLIKE < like.std())).any()
    return (0, 2, 3) if unlike else (0, 1, 2, 3)


def _dead_leaves(random: np.random.Generator, colours: int, height: int, width: int) -> Array:
    """With a mean near zero and a spread near one."""
    textures = [_texture(random, height, width, random.uniform(0.3, 1.3)) for _ in range(_TEXTURES)]
    saturation = random.uniform(0.1, 0.7)

    def colour() -> Array:
        return random.normal() + saturation * random.normal(size=(colours, 1, 1))

    picture = 0.7 * colour() + 0.5 * colour() * _texture(random, height, width, 1.6)
    picture += 0.2 * random.random() * textures[0]
    count = int(_FEWEST_SHAPES * (_MOST_SHAPES / _FEWEST_SHAPES) ** random.random())
    for radius in np.geomspace(0.4, random.uniform(0.01, 0.06), count) * max(height, width) + 1:
        middle = random.random(2) * (height, width)
        rows, columns = (slice(max(0, int(at - radius)), int(at + radius) + 1) for at in middle)
        under = picture[:, rows, columns]
        down = (np.arange(height)[rows, None] - middle[0]) / radius
        across = (np.arange(width)[columns] - middle[1]) / radius
        along, distance = _shape(random, down, across)
        shading = 0.4 * random.normal() * (along + np.minimum(distance, 1) ** 2)
        texture = 0.9 * random.random() ** 2 * textures[random.integers(_TEXTURES)][rows, columns]
        cover = ((1 - distance) * radius * random.uniform(0.2, 1)).clip(0, 1)
        under += cover * (colour() + shading + texture - under)
    return np.asarray(picture * random.uniform(0.6, 1.3))


def _shape(random: np.random.Generator, down: Array, across: Array) -> tuple[Array, Array]:
    """Of a turned ellipse or rectangle: the place along it, and a distance of 1 at its edge."""
    angle = random.uniform(0, np.pi) * (random.random() < 0.7)
    along = down * np.cos(angle) + across * np.sin(angle)
    aside = (across * np.cos(angle) - down * np.sin(angle)) / (random.random() ** 1.5 + 0.02)
    if random.random() < 0.5:
        return along, np.hypot(along, aside)
    return along, np.maximum(abs(along), abs(aside)) * np.sqrt(2)


def _texture(random: np.random.Generator, height: int, width: int, slope: float) -> Array:
    """Noise whose spectrum falls with ``slope``, or else stripes or a weave."""
    down, across = np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)
    spectrum = np.maximum(np.hypot(down * random.uniform(0.5, 2), across), 1e-4) ** -slope
    if random.random() < _WOVEN_SHARE:
        frequency, spectrum = 0.02 * 15 ** random.random(), np.full_like(spectrum, 1e-9)
        for angle in random.uniform(-np.pi / 2, np.pi / 2, random.integers(1, 3)):
            off = np.hypot(down - frequency * np.sin(angle), across - frequency * np.cos(angle))
            spectrum += np.exp(-((off / (frequency * random.uniform(0.05, 0.3))) ** 2))
    spectrum[0, 0] = 0
    phases = np.exp(2j * np.pi * random.random(spectrum.shape))
    noise = np.fft.irfft2(spectrum * phases, (height, width))
    return np.asarray(noise / noise.std())
