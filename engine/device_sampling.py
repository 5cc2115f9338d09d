"""`sampling.choose` for all rows of a step at once, on their device. Only the choices travel back, in one copy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..kernels.staging import upload
from .sampling import Choice, TokenRule


def as_choices(answered: Tensor, rules: Sequence[TokenRule]) -> list[Choice]:
    """Waits for what `answers` gave."""
    choices = []
    for rule, (token, logprob, *top) in zip(rules, answered.tolist(), strict=True):
        ids, logprobs = top[: len(top) // 2], top[len(top) // 2 :][: rule.options.top_logprobs]
        choices.append(Choice(int(token), logprob, dict(zip(map(int, ids), logprobs, strict=False))))
    return choices


def answers(logits: Tensor, rules: Sequence[TokenRule], vocabulary: int) -> Tensor:
    """For logits [rules, vocab], of which the first `vocabulary` can be drawn.

    float32 [rules, 2 + 2n]: the token and its log-probability, then the n likeliest ids and theirs.
    """
    settings = [_settings(rule, vocabulary) for rule in rules]
    (table,) = upload([torch.tensor(settings, dtype=torch.float32, device="cpu")], logits.device)
    top_k, temperature, top_p, min_p, penalty, draw, given = table.split(1, 1)
    scores = _restricted(_biased(_penalised(_drawn_from(logits, rules)[:, :vocabulary], rules, penalty), rules), rules)
    if (width := int(max(row[0] for row in settings))) == 1:
        token = scores.argmax(1, keepdim=True)
    else:
        scores, tokens = scores.topk(width)
        rank = torch.arange(width, device=logits.device)
        weights = ((scores - scores[:, :1]) / temperature).exp() * (rank < top_k)
        sums = weights.cumsum(1)
        weights *= ((sums - weights < top_p * sums[:, -1:]) | (rank == 0)) & (weights >= min_p)
        sums = weights.cumsum(1)
        place = (sums <= draw * sums[:, -1:]).sum(1, keepdim=True).minimum((weights > 0).sum(1, keepdim=True) - 1)
        token = tokens.gather(1, place.clamp_min(0))
    token = torch.where(given < 0, token, given.long())
    normaliser = logits.logsumexp(1, keepdim=True)
    columns = [token.float(), logits.gather(1, token) - normaliser + normaliser * 0]  # NaN unless that is finite
    if count := min(vocabulary, max(rule.options.top_logprobs for rule in rules)):
        best, ids = logits[:, :vocabulary].topk(count)
        columns += [ids.float(), best - normaliser]
    return torch.cat(columns, 1)


def _settings(rule: TokenRule, vocabulary: int) -> list[float]:
    options = rule.options
    is_drawn = rule.token is None and options.temperature > 0
    top_k = min(options.top_k or vocabulary, vocabulary) if is_drawn else 1
    temperature = min(max(options.temperature, 1e-30), 1e30)  # within float32
    given = -1 if rule.token is None else rule.token
    return [top_k, temperature, options.top_p, options.min_p, options.repetition_penalty, rule.draw, given]


def _drawn_from(logits: Tensor, rules: Sequence[TokenRule]) -> Tensor:
    if all(rule.scores is None for rule in rules):
        return logits
    return torch.stack([row if rule.scores is None else rule.scores for row, rule in zip(logits, rules, strict=True)])


def _penalised(scores: Tensor, rules: Sequence[TokenRule], penalty: Tensor) -> Tensor:
    if all(rule.options.repetition_penalty == 1 for rule in rules):
        return scores
    seen = np.zeros(scores.shape, bool)
    for row, rule in zip(seen, rules, strict=True):
        row[[token for token in set(rule.history) if token < len(row)]] = True
    (mask,) = upload([torch.from_numpy(seen)], scores.device)
    return torch.where(mask, torch.where(scores > 0, scores / penalty, scores * penalty), scores)


def _biased(scores: Tensor, rules: Sequence[TokenRule]) -> Tensor:
    if not (places := [row * scores.shape[1] + token for row, rule in enumerate(rules) for token in rule.biases]):
        return scores
    biases = np.array([bias for rule in rules for bias in rule.biases.values()], np.float32)
    given = upload([torch.from_numpy(np.array(places, np.int64)), torch.from_numpy(biases)], scores.device)
    return scores.flatten().index_add(0, *given).view(scores.shape)


def _restricted(scores: Tensor, rules: Sequence[TokenRule]) -> Tensor:
    if all(rule.allowed is None for rule in rules):
        return scores
    anything = np.ones(scores.shape[1], bool)
    allowed = np.stack([anything if rule.allowed is None else rule.allowed for rule in rules])
    (mask,) = upload([torch.from_numpy(allowed)], scores.device)
    return torch.where(mask, scores, -torch.inf)
