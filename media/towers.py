"""A model's vision and audio towers, each loaded at its first use, with a cache of their recent embeddings."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InvalidArgument, NumericalError
from ..kernels.devices import explaining_memory
from ..kernels.memory import require_intact
from ..model.towers import ImageConfig, SoundConfig, Tower, TowerConfig
from ..model.watch import ModelWatch
from ..text.parts import KINDS, Medium, Slots, data_url
from .features import CLIP_SAMPLES, FEATURES, FRAME
from .images import as_png, read_pixels
from .sound import RATE, Room, as_wav, read_sound, stated_seconds
from .sources import Content, content_of

_CACHE_BYTES = 1 << 28  # as many images or clips as fill Gemma 3n's context
_ADVICE = 'Lower the capacity, or use the device "cpu"'
_decoding = threading.Lock()  # one medium at a time, since a large image takes much memory
_running = threading.Lock()  # one tower at a time, since several would leave no cores for a server's streams
_watching = threading.Lock()
_loading = {kind: threading.Lock() for kind in KINDS}


class Towers:
    def __init__(self, load: Callable[[str], Tower], vocab_size: int) -> None:
        self._load, self._vocab_size = load, vocab_size
        self.loaded: dict[str, Tower] = {}
        self._watches: dict[str, ModelWatch] = {}
        self._cache: dict[tuple, list[Tensor]] = {}  # least recently used first

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the watches and the cache: they identify weights by address, and a copy has other addresses."""
        return vars(self) | {"_watches": {}, "_cache": {}}

    def __getitem__(self, kind: str) -> Tower:
        if kind not in KINDS:
            raise InvalidArgument(f'a tower is for "image" or "audio", not {kind!r:.40}')
        if kind not in self.loaded:
            with _loading[kind], torch.inference_mode(False):
                if kind not in self.loaded:  # another thread may have loaded it meanwhile
                    self.loaded[kind] = self._load(kind)
        return self.loaded[kind]

    def slots(self, medium: Medium, room: int | None = None) -> Slots:
        """The medium's token ids in a prompt, and a function that embeds it.

        The medium is decoded now, unless its embeddings are cached. The tower runs only when that function is called.
        room: a sound that is plainly longer than this many tokens is refused before it is decoded.
        """
        content, tower, sound_room = self._open(medium, room)
        config = tower.config
        epoch = self._epoch(medium.kind, tower)
        key = None
        if epoch is not None:
            digest = content.digest or _pixel_key(_decoded(content, config, sound_room))
            key = (digest, medium.kind, epoch)
            cached = self._cache.get(key)
            if cached is not None:
                end_rows = 1 if config.embeds_end else 0
                counts = [len(span) - end_rows for span in cached]
                return self._slots(config, counts, partial(self._store, key, cached))
        inputs = _inputs(content, config, sound_room)
        embed = _run if key is None else partial(self._run_cached, key)
        counts = [config.tokens_for(each.shape) for each in inputs]
        return self._slots(config, counts, partial(embed, tower, inputs, content.name))

    def inline(self, medium: Medium, room: int | None = None) -> str:
        """A data URL with the same embeddings, which outlives the medium's file.

        It holds the file's bytes, or the decoded medium if that is smaller.
        """
        if isinstance(medium.source, str) and medium.source.startswith(data_url(b"")):  # it came from this method
            return medium.source
        content, tower, sound_room = self._open(medium, room)
        data = content.data
        config = tower.config
        decoded = _decoded(content, config, sound_room)  # now, so that an error names the file
        if isinstance(config, ImageConfig) and config.size_for(*decoded.shape[:2]) != decoded.shape[:2]:
            # The resized image would shrink again, so the original is kept.
            return data_url(data if isinstance(data, bytes) else as_png(read_pixels(data, content.name)))
        if isinstance(data, bytes) and len(data) < decoded.nbytes:
            return data_url(data)
        return data_url(as_png(decoded) if isinstance(config, ImageConfig) else as_wav(decoded))

    def forget(self) -> None:
        self._cache = {}

    def close(self) -> list[Tower]:
        """Drops the towers and the cache. Returns the towers that were loaded."""
        towers = list(self.loaded.values())
        self.loaded = {}
        self._watches = {}
        self.forget()
        return towers

    def _epoch(self, kind: str, tower: Tower) -> int | None:
        """A number that changes whenever the tower does. None if its outputs must not be cached, as under a hook."""
        with _watching:
            if kind not in self._watches:
                self._watches[kind] = ModelWatch(tower)
            watch = self._watches[kind]
            watch.refresh_values()
            return watch.epoch if watch.is_replayable else None

    def _open(self, medium: Medium, room: int | None) -> tuple[Content, Tower, Room | None]:
        content = content_of(medium)  # first, since a mistyped path should not have to wait for a download
        tower = self[medium.kind]
        sound_room = None
        if room is not None and isinstance(tower.config, SoundConfig):
            sound_room = _sound_room(tower.config, room)
            sound_room.require(stated_seconds(content.data), content.name)
        return content.read(), tower, sound_room

    def _slots(self, config: TowerConfig, counts: list[int], embed: Callable[[], list[Tensor]]) -> Slots:
        # Early GGUFs' vocabularies end before these ids. Inside a span, id 0 selects the same per-layer embedding.
        soft_id = config.soft_id if config.soft_id < self._vocab_size else 0
        end_id = config.end_id if config.end_id < self._vocab_size else 0
        runs = [[config.begin_id, *[soft_id] * count, end_id] for count in counts]
        return Slots(runs, config.margin, embed)

    def _run_cached(self, key: tuple, tower: Tower, inputs: Sequence[Tensor], name: str) -> list[Tensor]:
        with _running:
            spans = self._cache.get(key)  # another thread may have embedded the same medium meanwhile
            if not spans:
                spans = [span.cpu() for span in _run(tower, inputs, name)]
            return self._store(key, spans)

    def _store(self, key: tuple, spans: list[Tensor]) -> list[Tensor]:
        """Caches the spans as the most recently used, and returns them."""
        kept = dict(self._cache)  # a copy, since other threads read the cache without a lock
        kept.pop(key, None)
        kept[key] = spans
        while len(kept) > 1 and sum(span.nbytes for each in kept.values() for span in each) > _CACHE_BYTES:
            oldest = next(iter(kept))
            del kept[oldest]
        self._cache = kept
        return spans


def _pixel_key(pixels: Tensor) -> tuple:
    return pixels.shape, pixels.numpy().tobytes()


def _sound_room(config: SoundConfig, tokens: int) -> Room:
    """An upper bound on the sound that fits in so many tokens: the whole clips, and one more for a partial clip."""
    clip_tokens = config.tokens_for(_clip_shape(config.features, config.frame_width))
    clips = tokens // clip_tokens + 1
    return Room(clips * CLIP_SAMPLES // RATE, tokens)


@cache
def _clip_shape(features: str, frame_width: int) -> tuple[int, ...]:
    return FEATURES[features](np.zeros(CLIP_SAMPLES, np.float32), frame_width).shape


def _decoded(content: Content, config: TowerConfig, room: Room | None) -> Any:
    with _decoding:
        if isinstance(config, ImageConfig):
            return read_pixels(content.data, content.name, config)
        return read_sound(content.data, content.name, room)


def _inputs(content: Content, config: TowerConfig, room: Room | None) -> list[Tensor]:
    """An image's uint8 pixels, or the features of each clip."""
    if not isinstance(config, SoundConfig):
        return [_decoded(content, config, room)]
    samples = _decoded(content, config, room)
    if len(samples) <= FRAME:
        raise InvalidArgument(f"{content.name} is too short: it needs more than {1000 * FRAME // RATE} ms of sound")
    starts = range(0, len(samples) - FRAME, CLIP_SAMPLES)  # a last clip shorter than a frame is dropped
    if len(starts) > 1:
        length = f"{content.name} lasts {len(samples) / RATE:.1f} s"
        warnings.warn(f"{length}, so the model hears it as {len(starts)} clips of up to 30 s", stacklevel=2)
    clips = (samples[start : start + CLIP_SAMPLES] for start in starts)
    return [torch.from_numpy(FEATURES[config.features](clip, config.frame_width)) for clip in clips]


def _run(tower: Tower, inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    """Runs the tower. Returns embeddings [tokens, hidden] for each input."""
    device = next(tower.parameters()).device
    # Only a trace can use a gradient that comes through a prompt, and a trace freezes the weights.
    is_frozen = not any(weight.requires_grad for weight in tower.parameters())
    wants_gradient = torch.is_grad_enabled() and is_frozen
    embeddings = []
    with torch.set_grad_enabled(wants_gradient), explaining_memory(device, f"the tower for {name}", _ADVICE):
        for each in inputs:
            batch = each.to(device)[None]
            if not batch.is_floating_point():  # uint8 pixels
                batch = batch / 255
            embeddings.append(tower(batch)[0])
    require_intact(chain(tower.parameters(), tower.buffers()))
    if not all(each.isfinite().all() for each in embeddings):
        raise NumericalError(f"the tower produced NaN or infinity for {name}, so its weights are probably damaged")
    return embeddings
