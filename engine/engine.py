"""Serves all requests from one shared cache. Whoever waits for a result runs the steps, for everyone."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..cache import saved_sequence_ids
from ..errors import BadSavedState, Error, InvalidArgument, PromptTooLong
from ..model import Decoder
from ..model.specs import Purpose
from ..text import Tokenizer
from ..text.embedding import POOLINGS
from ..text.prompt import Prompt
from .context import Context
from .embedding import EmbeddingRequest
from .forking import EngineLock
from .options import Options
from .request import Generation, Lane, Piece, Request
from .saving.saved import FilePath, read_state, write_state
from .scheduling.prefixes import Prefix, common_length
from .scheduling.scheduler import Scheduler
from .scheduling.shifts import longest_unbroken
from .scheduling.unbroken import LONGEST_IMAGE, run_ends, source_length
from .schema import SchemaCompiler

_SAVED_PREFIXES = 3  # the last sequence, and the latest places where it may be branched
_TEXTS_AT_ONCE = 1024  # to embed; every step looks through all that wait
_ENCODED_AT_ONCE = 1024  # tokens; an encoder is small, and has no streams to hold up
_R = TypeVar("_R", bound=Request)
_GREEDY, _SCORING = Options(temperature=0), Options(temperature=0, max_tokens=0)


class Engine:
    def __init__(self, model: Decoder, tokenizer: Tokenizer, capacity: int, cache_dtype: torch.dtype) -> None:
        self.model, self.tokenizer, self.device = model, tokenizer, model.device
        self.config = config = model.config
        # Ids without a piece, or without a per-layer row, are padding or stand for images and audio.
        self.vocabulary = vocabulary = min(len(tokenizer), config.per_layer_vocab_size or config.vocab_size)
        is_encoder = config.purpose in (Purpose.EMBED, Purpose.RANK) and self.device.type == "cpu"
        context = Context(model, capacity, cache_dtype, micro_batch=_ENCODED_AT_ONCE if is_encoder else None)
        self.scheduler = Scheduler(context, min(capacity, config.context_length), vocabulary)
        self._schemas = SchemaCompiler(tokenizer, vocabulary)
        self._watch = context.watch
        self._epoch = self._watch.epoch  # of the model that computed the prefixes
        self._lock = EngineLock()

    @property
    def is_in_step(self) -> bool:
        """Whether the caller is a hook, run by a step of this engine."""
        return self._lock.is_held_here

    def generate(self, prompts: list[Prompt], options: Options) -> list[Generation]:
        """`options.n` results for each prompt, in order."""
        return [request.result for request in self._finished(self.requests(prompts, options))]

    def score(self, prompt: Prompt, continuations: list[Prompt]) -> list[list[float]]:
        """The log-probability of each token of each continuation."""
        if not prompt:
            raise InvalidArgument("the prompt is empty, and this model has no BOS to predict the first token from")
        requests = self.requests([prompt + each for each in continuations], _SCORING, scored_from=len(prompt))
        return [[choice.logprob for choice in request.prompt_scores] for request in self._finished(requests)]

    def embed(
        self, prompts: list[Prompt], pooling: str, normalize: bool, dimensions: int | None = None
    ) -> list[Tensor]:
        """For each prompt: [dimensions], or [tokens, dimensions] without pooling."""
        requests = self.embedding_requests(prompts, pooling)
        for start in range(0, len(requests), _TEXTS_AT_ONCE):
            self._finished(requests[start : start + _TEXTS_AT_ONCE], look=False)  # no prefix is reused
        return [request.vector(normalize, dimensions) for request in requests]

    def stream(self, prompt: Prompt, options: Options) -> Iterator[Piece]:
        """A bad request raises here, and not at the first piece."""
        if options.n not in (None, 1):
            raise InvalidArgument("a stream has one sample; for n samples, use generate or chat")
        return self._pieces(*self.requests([prompt], options, streamed=True))

    def requests(
        self, prompts: list[Prompt], options: Options, streamed: bool = False, scored_from: int | None = None
    ) -> list[Request]:
        """`options.n` checked requests for each prompt, not yet submitted."""
        self.model.config.require_purpose("write or score text", Purpose.GENERATE, Purpose.REWRITE)
        if options.context_shift and not self.scheduler.cache.is_plain:
            raise InvalidArgument("context_shift cannot take tokens out of this model's recurrent state or source")
        if options.draft and not self.scheduler.cache.can_rewind:
            raise InvalidArgument("draft cannot go with a recurrent state, which could not take back a wrong guess")
        sources = [source_length(self.model.config, prompt.ids) for prompt in prompts]
        if scored_from and scored_from <= max(sources, default=0):
            raise InvalidArgument("this model only reads its source, and has no scores for those tokens")
        for prompt in prompts:
            self._check(prompt, options)
        if (token := max(options.logit_bias, default=0)) >= self.vocabulary:
            raise InvalidArgument(
                f"logit_bias has the token id {token}, but the model writes 0 to {self.vocabulary - 1}"
            )
        start = self._schemas.compile(options.schema, options.toolbox)
        ids, tokenizer = self.scheduler.ids, self.tokenizer
        return [
            Request(
                next(ids), prompt, options, tokenizer, sample, streamed, start and start.copy(), scored_from, source
            )
            for prompt, source in zip(prompts, sources, strict=True)
            for sample in range(options.n or 1)
        ]

    def embedding_requests(self, prompts: list[Prompt], pooling: str) -> list[EmbeddingRequest]:
        """Checked, and not yet submitted."""
        scheduler = self.scheduler
        if pooling not in POOLINGS:
            raise InvalidArgument(f"pooling is one of {', '.join(POOLINGS)}, not {pooling!r}")
        for index, prompt in enumerate(prompts):
            if not prompt:
                raise InvalidArgument(f"text {index} is empty")
            if len(prompt) > scheduler.limit:
                raise PromptTooLong(f"text {index} has {len(prompt)} tokens, but the context holds {scheduler.limit}")
            self._check_images(prompt)
        is_causal = self.model.config.purpose is Purpose.GENERATE
        is_brief = sum(map(len, prompts)) <= scheduler.context.micro_batch
        lane = Lane.BRIEF_EMBEDDING if is_brief else Lane.LONG_EMBEDDING
        return [
            EmbeddingRequest(next(scheduler.ids), prompt, self.tokenizer, pooling, lane, is_causal)
            for prompt in prompts
        ]

    def serve_step(self, arrivals: list[Request]) -> None:
        """One step for an owner who alone uses the model, and never changes it. A failure ends only its own request."""
        with self._lock.held():
            self.scheduler.waiting += arrivals
            try:
                self.scheduler.context.notice_changes()
                self.scheduler.step(is_model_fixed=True)
            except Exception as error:
                self.scheduler.blame(error)

    def _finished(self, requests: list[_R], look: bool = True) -> list[_R]:
        with self._submitted(requests, look):
            for request in requests:
                while not request.done:
                    self._step_for(request)
                if request.error:
                    raise request.error
        return requests

    def _pieces(self, request: Request) -> Iterator[Piece]:
        with self._submitted([request]):
            while not request.done or request.pieces:  # in this order: another thread adds pieces, then ends it
                if not request.pieces:
                    self._step_for(request)
                    continue
                with self._lock.held():  # another thread may still be completing the result
                    piece = request.pieces.popleft()
                yield piece
            if request.error:
                raise request.error

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """This model's greedy continuation, as a `Drafter` for another model."""
        if len(tokens) > self.scheduler.limit or max(tokens) >= self.model.config.vocab_size:
            return []
        options = _GREEDY.updated({"max_tokens": count})
        # A stale model or stale keys could only make the guesses worse, so neither is checked.
        return self._finished(self.requests([Prompt(tokens)], options), look=False)[0].result.tokens

    def _check(self, prompt: Prompt, options: Options) -> None:
        limit = self.scheduler.limit
        if not prompt:
            raise InvalidArgument("the prompt is empty")
        if len(prompt) > limit and not options.context_shift:
            raise PromptTooLong(f"the prompt has {len(prompt)} tokens, but the context holds {limit}")
        if options.context_shift and options.keep >= limit:
            raise InvalidArgument(f"keep is {options.keep}, which leaves no room in a context of {limit}")
        if (
            prompt.spans
            and len(prompt) > limit
            and options.keep + (run := longest_unbroken(prompt.identities())) > limit
        ):
            raise PromptTooLong(f"a shift cannot part a span of {run} tokens, and the context holds only {limit}")
        self._check_images(prompt)

    def _check_images(self, prompt: Prompt) -> None:
        if self.model.config.two_way_id is not None:
            longest = np.bincount(run_ends(self.model.config, np.array(prompt.ids))).max()
            if longest > LONGEST_IMAGE:
                raise PromptTooLong(f"an image has {longest} tokens, and the most is {LONGEST_IMAGE}")

    def forget(self) -> None:
        with self._lock.held():
            self.scheduler.forget_prefixes()

    def save(self, path: FilePath, notes: Mapping[str, Any] | None, tokens: list[int] | None = None) -> None:
        """Writes what has been computed of `tokens`; by default, the most recently used prefix."""
        with self._lock.held():
            self._notice_changes(look=True)
            entries = self.scheduler.index.entries
            wanted = entries[-1].tokens if tokens is None and entries else np.array(tokens or [], np.int64)
            prefixes = [e for e in entries if common_length(e.tokens, wanted) == len(e.tokens)]
            chosen = sorted(prefixes[-_SAVED_PREFIXES:], key=lambda entry: len(entry.tokens))
            state = self.scheduler.cache.export([entry.seq for entry in chosen])
            state["tokens"] = torch.from_numpy(chosen[-1].tokens if chosen else np.zeros(0, np.int64))
            write_state(path, self.model, state, notes)

    def load(self, path: FilePath) -> dict[str, Any]:
        """Adds a saved prefix to the index, as far as it fits. Returns the file's notes."""
        state, notes = read_state(path, self.model)
        if "tokens" not in state:
            raise BadSavedState(f"{path} was written by Context.save, and does not say which tokens it holds")
        with self._lock.held():
            self._notice_changes(look=True)
            index, cache = self.scheduler.index, self.scheduler.cache
            seqs = saved_sequence_ids(state)
            while index.entries and not cache.has_room_for(state):
                index.drop(index.entries[0])
            if not cache.has_room_for(state):
                seqs = seqs[-1:]  # the others are its prefixes, but need not share its cells
            targets = {seq: next(self.scheduler.ids) for seq in seqs}
            cache.restore(state, targets, max_rows=min(self.scheduler.limit, cache.free_cells))
            for seq in targets.values():
                index.adopt(Prefix(seq, state["tokens"][: cache.length(seq)].numpy().copy()))
        return notes

    @contextmanager
    def _submitted(self, requests: Sequence[Request], look: bool = True) -> Iterator[None]:
        scheduler = self.scheduler
        try:
            with self._lock.held():
                self._notice_changes(look)
                scheduler.waiting += requests
            yield
        finally:
            for request in requests:
                request.cancelled = True
            # The garbage collector may close a stream in the middle of a step. That step then retires it.
            if not self._lock.is_held:
                with self._lock.held():
                    scheduler.retire()
                    if any(request.streamed for request in requests):  # its reader may have edited the weights
                        with suppress(Error):
                            self._notice_changes(look=True)

    def _step_for(self, request: Request) -> None:
        with self._lock.held():
            if not (request.done or request.pieces):  # another thread's step may have served it
                self._notice_changes(look=False)
                self.scheduler.step()

    def _notice_changes(self, look: bool) -> None:
        """Drops the prefixes of a model that has changed. look: whether to compare the weights' values too."""
        self.scheduler.context.notice_changes()
        if look:
            self._watch.refresh_values()
        if self._watch.epoch != self._epoch:
            self.scheduler.forget_prefixes()
            self._epoch = self._watch.epoch
        self.scheduler.sharing = self._watch.is_replayable
