"""A model's towers, each loaded at its first use, and the embeddings that they made lately."""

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

_REMEMBERED_BYTES = 1 << 28  # as many images or clips as fill Gemma 3n's context
_ADVICE = 'Lower the capacity, or use the device "cpu"'
# One at a time: a large image takes much memory, and several towers would leave a server's streams no cores.
_decoding, _running = threading.Lock(), threading.Lock()
_watching = threading.Lock()
_loading = {kind: threading.Lock() for kind in KINDS}


class Towers:
    def __init__(self, load: Callable[[str], Tower], vocab_size: int) -> None:
        self._load, self._vocab_size = load, vocab_size
        self.loaded: dict[str, Tower] = {}
        self._watches: dict[str, ModelWatch] = {}
        self._remembered: dict[tuple, list[Tensor]] = {}  # least recently used first

    def __getstate__(self) -> dict[str, Any]:
        """A watch knows its tower by addresses, which a copy does not share."""
        return vars(self) | {"_watches": {}, "_remembered": {}}

    def __getitem__(self, kind: str) -> Tower:
        if kind not in KINDS:
            raise InvalidArgument(f'a tower is for "image" or "audio", not {kind!r:.40}')
        if kind not in self.loaded:
            with _loading[kind], torch.inference_mode(False):
                if kind not in self.loaded:  # another thread may have loaded it meanwhile
                    self.loaded[kind] = self._load(kind)
        return self.loaded[kind]

    def slots(self, medium: Medium, room: int | None = None) -> Slots:
        """The medium is decoded now, unless it is remembered. The tower runs only when its embeddings are asked for.

        room: a sound that is plainly longer than this many tokens is refused before it is decoded.
        """
        content, tower, sound_room = self._open(medium, room)
        config, key = tower.config, None
        with _watching:
            if medium.kind not in self._watches:
                self._watches[medium.kind] = ModelWatch(tower)
            watch = self._watches[medium.kind]
            watch.refresh_values()
            epoch = watch.epoch if watch.is_replayable else None
        if epoch is not None:
            key = (content.digest or _digest(_decoded(content, config, sound_room)), medium.kind, epoch)
            if (known := self._remembered.get(key)) is not None:
                counts = [len(span) - config.embeds_end for span in known]
                return self._slots(config, counts, partial(self._remember, key, known))
        inputs = _inputs(content, config, sound_room)
        embed = partial(self._embed, key) if key else _run
        counts = [config.tokens_for(each.shape) for each in inputs]
        return self._slots(config, counts, partial(embed, tower, inputs, content.name))

    def inline(self, medium: Medium, room: int | None = None) -> str:
        """A data URL that gives the same embeddings, whatever becomes of a file. A large one is kept decoded."""
        if isinstance(medium.source, str) and medium.source.startswith(data_url(b"")):  # it is one of ours
            return medium.source
        content, tower, sound_room = self._open(medium, room)
        data, name, config = content.data, content.name, tower.config
        decoded = _decoded(content, config, sound_room)  # now, so that an error names the file
        if isinstance(config, ImageConfig) and config.size_for(*decoded.shape[:2]) != decoded.shape[:2]:
            # The resized image would shrink again, so the original is kept.
            return data_url(data if isinstance(data, bytes) else as_png(read_pixels(data, name)))
        if isinstance(data, bytes) and len(data) < decoded.nbytes:
            return data_url(data)
        return data_url(as_png(decoded) if isinstance(config, ImageConfig) else as_wav(decoded))

    def forget(self) -> None:
        self._remembered = {}

    def close(self) -> list[Tower]:
        """Lets go of everything. Returns the towers that were loaded."""
        towers = list(self.loaded.values())
        self.loaded = {}
        self._watches = {}
        self.forget()
        return towers

    def _open(self, medium: Medium, room: int | None) -> tuple[Content, Tower, Room | None]:
        content = content_of(medium)  # first, since a mistyped path should not have to wait for a download
        tower = self[medium.kind]
        sound_room = None
        if room is not None and isinstance(tower.config, SoundConfig):
            sound_room = _sound_room(tower.config, room)
            sound_room.require(stated_seconds(content.data), content.name)
        return content.read(), tower, sound_room

    def _slots(self, config: TowerConfig, counts: list[int], embed: Callable[[], list[Tensor]]) -> Slots:
        # Early GGUFs' vocabularies end before these ids. In a span, they and 0 choose the same per-layer row.
        soft, end = (token if token < self._vocab_size else 0 for token in (config.soft_id, config.end_id))
        return Slots([[config.begin_id, *[soft] * count, end] for count in counts], config.margin, embed)

    def _embed(self, key: tuple, tower: Tower, inputs: Sequence[Tensor], name: str) -> list[Tensor]:
        with _running:
            known = self._remembered.get(key)  # another thread may have been asked about the same
            return self._remember(key, known or [span.cpu() for span in _run(tower, inputs, name)])

    def _remember(self, key: tuple, spans: list[Tensor]) -> list[Tensor]:
        kept = {other: each for other, each in self._remembered.items() if other != key} | {key: spans}
        while len(kept) > 1 and sum(span.nbytes for each in kept.values() for span in each) > _REMEMBERED_BYTES:
            del kept[next(iter(kept))]
        self._remembered = kept
        return spans


def _digest(pixels: Tensor) -> tuple:
    return pixels.shape, pixels.numpy().tobytes()


def _sound_room(config: SoundConfig, tokens: int) -> Room:
    """A little more than fits: the whole clips, and one more for a last part."""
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
    starts = range(0, len(samples) - FRAME, CLIP_SAMPLES)  # a rest shorter than a frame would add none
    if len(starts) > 1:
        length = f"{content.name} lasts {len(samples) / RATE:.1f} s"
        warnings.warn(f"{length}, so the model hears it as {len(starts)} clips of up to 30 s", stacklevel=2)
    clips = (samples[start : start + CLIP_SAMPLES] for start in starts)
    return [torch.from_numpy(FEATURES[config.features](clip, config.frame_width)) for clip in clips]


def _run(tower: Tower, inputs: Sequence[Tensor], name: str) -> list[Tensor]:
    """[tokens, hidden] for each."""
    device = next(tower.parameters()).device
    wants_gradient = torch.is_grad_enabled() and not any(weight.requires_grad for weight in tower.parameters())
    # A trace freezes the weights. Nobody else can use a gradient that comes through a prompt.
    with torch.set_grad_enabled(wants_gradient), explaining_memory(device, f"the tower for {name}", _ADVICE):
        batches = (x.to(device)[None] for x in inputs)
        embeddings = [tower(x if x.is_floating_point() else x / 255)[0] for x in batches]
    require_intact(chain(tower.parameters(), tower.buffers()))
    if not all(each.isfinite().all() for each in embeddings):
        raise NumericalError(f"the tower produced NaN or infinity for {name}, so its weights are probably damaged")
    return embeddings
