"""Beam search on forks of one sequence. It follows transformers' rules, and so finds the same texts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..text.prompt import Prompt
from .batch import Inputs, prompt_inputs
from .context import Context
from .options import Options
from .requests.generation import broken_logits
from .requests.reply import Reply
from .results import Generation
from .sampling.cpu import highest, penalised
from .sampling.rules import Choice
from .sampling.sampler import Sampler


class Writer(NamedTuple):
    """The state of one text."""

    sampler: Sampler
    reply: Reply


@dataclass(eq=False)
class _Beam:
    seq: int
    choices: list[Choice]
    score: float  # the sum of their log-probabilities, after any penalties
    writer: Writer | None  # its first child takes that over


class _Candidate(NamedTuple):
    score: float
    parent: _Beam
    choice: Choice


@dataclass
class BeamSearch:
    context: Context
    options: Options
    prompt: Prompt
    vocabulary: int  # how many ids may be chosen
    new_writer: Callable[[], Writer]
    free_ids: Iterator[int]  # for forks
    _finished: list[tuple[float, Generation]] = field(default_factory=list)  # with their scores, best first
    # What every result reports
    _started: float = 0.0
    _prompt_seconds: float = 0.0
    _reused: int = 0

    def run(self, seq: int) -> list[Generation]:
        """The `n` best texts, best first. `seq` holds the start of the prompt, and afterwards all of it."""
        cache = self.context.cache
        others = set(cache.seqs()) | {seq}
        first = self.new_writer()
        self._started = first.reply.submitted
        self._reused = cache.length(seq)
        logits = self.context.decode_validated(prompt_inputs(self.prompt, self._reused, len(self.prompt), seq, True))
        first.reply.note_prompt_done()
        self._prompt_seconds = first.reply.result.prompt_seconds
        if self.options.max_tokens == 0:
            self._finish(first, 0, 1, is_cut=True)
        else:
            try:
                self._search([_Beam(self._fork(seq), [], 0.0, first)], logits)
            finally:
                for fork in set(cache.seqs()) - others:
                    cache.seq_rm(fork)
        return [result for _, result in self._finished[: self.options.n or 1]]

    def _search(self, beams: list[_Beam], logits: Tensor) -> None:
        cache = self.context.cache
        while True:
            length = len(beams[0].choices) + 1
            has_cells = cache.free_cells >= self.options.beams
            has_position = cache.end(beams[0].seq) < self.context.config.context_length
            is_last = length == self.options.max_tokens or not (has_cells and has_position)
            children = self._advance(self._candidates(beams, logits), length, is_last)
            if not children or self._cannot_improve(children[0], length):
                return
            self._assign_sequences(beams, children)
            beams = children
            tokens = np.array([beam.choices[-1].token for beam in beams])
            inputs = Inputs(tokens, np.array([beam.seq for beam in beams]), None, None, np.ones(len(beams), bool))
            logits = self.context.decode_validated(inputs)

    def _candidates(self, beams: list[_Beam], logits: Tensor) -> list[_Candidate]:
        """The best continuations of all beams, best first. They fill the beams even if some of them stop."""
        logprobs = logits.log_softmax(-1).cpu()
        if not logprobs.logsumexp(-1).isfinite().all():
            raise broken_logits()
        candidates = []
        for beam, row in zip(beams, logprobs, strict=True):
            assert beam.writer is not None
            scores = self._scores(beam.writer, row)
            top_logprobs = {}
            if self.options.top_logprobs:
                likeliest = highest(row[: self.vocabulary].numpy(), self.options.top_logprobs)
                top_logprobs = {token: float(row[token]) for token in likeliest.tolist()}
            for token in highest(scores, 2 * self.options.beams + len(beam.writer.sampler.stop_ids)).tolist():
                if scores[token] > -np.inf:
                    choice = Choice(token, float(row[token]), top_logprobs)
                    candidates.append(_Candidate(beam.score + float(scores[token]), beam, choice))
        return sorted(candidates, key=lambda candidate: -candidate.score)

    def _scores(self, writer: Writer, logprobs: Tensor) -> np.ndarray:
        """[vocabulary], after the logits processors, the penalties and any grammar."""
        sampler, reply = writer
        generated = reply.result.tokens
        source_length = self.context.config.segments.source_length(np.array(self.prompt.ids))
        history = self.prompt.ids[source_length:] + generated if sampler.needs_history else []
        rule = sampler.rule(history, generated, reply.thought)
        rule = sampler.processed(rule, logprobs, self.vocabulary)
        given = logprobs if rule.scores is None else rule.scores
        scores = penalised(given[: self.vocabulary].numpy(), self.options, rule.history, rule.biases)
        return scores if rule.allowed is None else np.where(rule.allowed, scores, -np.inf)

    def _advance(self, candidates: list[_Candidate], length: int, is_last: bool) -> list[_Beam]:
        """Returns the beams that go on, best first. A text that ends counts only if it is among the best candidates."""
        children: list[_Beam] = []
        for rank, (score, parent, choice) in enumerate(candidates):
            may_finish = rank < self.options.beams
            if len(children) == self.options.beams or (is_last and not may_finish):
                break
            writer = self._take_writer(parent)
            sampler, reply = writer
            is_stop_token = choice.token in sampler.stop_ids
            if not is_stop_token:
                reply.append(choice)
            has_ended = is_stop_token or reply.has_stop_string or sampler.is_complete(reply.thought)
            if not (has_ended or is_last):
                children.append(_Beam(parent.seq, [*parent.choices, choice], score, writer))
            elif may_finish:
                stop_token = choice.token if is_stop_token else None
                self._finish(writer, score, length, is_cut=not has_ended, stop_token=stop_token)
        return children

    def _take_writer(self, beam: _Beam) -> Writer:
        """One in the beam's state. Its first child gets its own, and the others a new one that has caught up."""
        writer = beam.writer
        beam.writer = None
        if writer is None:
            writer = self.new_writer()
            for choice in beam.choices:
                writer.reply.append(choice)
        return writer

    def _finish(self, writer: Writer, score: float, length: int, is_cut: bool, stop_token: int | None = None) -> None:
        reply = writer.reply
        reply.submitted = self._started
        reply.result.prompt_seconds = self._prompt_seconds
        reply.result.reused_tokens = self._reused
        reply.finish("length" if is_cut else "stop", stop_token)
        self._finished.append((score / length**self.options.length_penalty, reply.result))
        self._finished.sort(key=lambda each: -each[0])
        if self.options.has_format:  # which leaves so few texts that beams would spell one in several ways
            best_of = {result.text: result for _, result in reversed(self._finished)}
            self._finished = [each for each in self._finished if each[1] is best_of[each[1].text]]
        del self._finished[self.options.beams :]

    def _cannot_improve(self, best: _Beam, length: int) -> bool:
        """As transformers guesses by default: by the score that the best beam would have if it ended now."""
        if len(self._finished) < self.options.beams:
            return False
        worst_finished, _ = self._finished[-1]
        return best.score / length**self.options.length_penalty <= worst_finished

    def _assign_sequences(self, parents: list[_Beam], children: list[_Beam]) -> None:
        """A beam's first child goes on in its sequence, and the others in forks. One without children is removed."""
        taken = set()
        for child in children:
            if child.seq in taken:
                child.seq = self._fork(child.seq)
            taken.add(child.seq)
        for parent in parents:
            if parent.seq not in taken:
                self.context.cache.seq_rm(parent.seq)

    def _fork(self, seq: int) -> int:
        fork = next(self.free_ids)
        self.context.cache.seq_cp(seq, fork)
        return fork
