"""Cache policies as their papers state them: a dense forward, token by token, with a mask for each head."""

import numpy as np
import torch

from gemma3n.cache import H2O, SnapKV, StreamingLLM


class Pyramid(SnapKV):
    """The budget falls with the depth."""

    def score(self, layer):
        scores = super().score(layer)
        kept = round(self.budget * (1 - 0.5 * layer.depth))
        return scores.scatter(0, scores.argsort(dim=0, descending=True, stable=True)[kept:], -torch.inf)


class Lopsided(StreamingLLM):
    """Head h keeps 3h tokens fewer than the budget."""

    def score(self, layer):
        scores = super().score(layer)
        for head in range(scores.shape[1]):
            older = scores[: len(scores) - (self.budget - self.sinks - 3 * head), head]
            older[older == 0] = -torch.inf
        return scores


class MaskedModel:
    """It keeps every key, and only hides the evicted ones."""

    def __init__(self, model, policy):
        self.model, self.policy, self.config = model, policy, model.config
        specs = self.config.attention_specs
        self.full = [i for i, spec in enumerate(specs) if spec.window is None and spec.kv_source == i]
        self.kept = {(i, head): [] for i in self.full for head in range(specs[i].kv_heads)}
        self.keys, self.values, self.queries = {}, {}, {}
        self.totals = {key: np.zeros(10_000) for key in self.kept}
        self.length = 0

    @torch.enable_grad()  # which selects torch's operations, and not the kernels
    def read(self, ids, is_prompt):
        logits = []
        for token in ids:
            for kept in self.kept.values():
                kept.append(self.length)
            position = torch.tensor([self.length])
            logits.append(self.model(torch.tensor([[token]]), positions=position, attend=self.attend)[0, 0].detach())
            self.length += 1
        rows = max(map(len, self.kept.values()))
        if rows >= self.policy.budget + (1 if is_prompt else self.policy.interval):
            self.kept = {key: sorted(self.survivors(*key)) for key in self.kept}
        return torch.stack(logits)

    def attend(self, layer, q, k, v):
        spec = self.config.attention_specs[layer]
        if k is not None:
            self.keys.setdefault(layer, []).append(k[0, 0].detach().double().numpy())
            self.values.setdefault(layer, []).append(v[0, 0].detach().double().numpy())
        self.queries.setdefault(layer, []).append(q[0, 0].detach().double().numpy())
        outputs = []
        for head in range(spec.heads):
            kv_head = head // (spec.heads // spec.kv_heads)
            seen, weights = self.weights(layer, head, self.length)
            outputs.append(weights @ np.array([self.values[spec.kv_source][t][kv_head] for t in seen]))
            if spec.window is None:
                self.totals[spec.kv_source, kv_head][seen] += weights
        return torch.tensor(np.array(outputs)).float()[None, None]

    def weights(self, layer, head, query):
        spec = self.config.attention_specs[layer]
        kv_head = head // (spec.heads // spec.kv_heads)
        if spec.window:
            seen = list(range(max(0, query - spec.window + 1), query + 1))
        else:
            seen = [t for t in self.kept[spec.kv_source, kv_head] if t <= query]
        scores = np.array([self.keys[spec.kv_source][t][kv_head] for t in seen]) @ self.queries[layer][query][head]
        weights = np.exp(scores - scores.max())
        return seen, weights / weights.sum()

    def survivors(self, layer, kv_head):
        policy, kept = self.policy, self.kept[layer, kv_head]
        budget = policy.budget
        if isinstance(policy, Lopsided):
            budget -= 3 * kv_head
        if isinstance(policy, Pyramid):
            budget = round(budget * (1 - 0.5 * self.full.index(layer) / max(1, len(self.full) - 1)))
        if isinstance(policy, StreamingLLM):
            return kept[: policy.sinks] + kept[policy.sinks :][-(budget - policy.sinks) :]
        recent = policy.recent if isinstance(policy, H2O) else policy.window
        earlier = kept[:-recent]
        scores = self.totals[layer, kv_head][earlier] if isinstance(policy, H2O) else self.votes(layer, kv_head)
        return [earlier[i] for i in np.argsort(-scores)[: budget - recent]] + kept[-recent:]

    def votes(self, layer, kv_head):
        policy, kept = self.policy, self.kept[layer, kv_head]
        votes = np.zeros(self.length)
        for reader, spec in enumerate(self.config.attention_specs):
            group = spec.heads // spec.kv_heads
            for head in range(kv_head * group, (kv_head + 1) * group) if spec.kv_source == layer else ():
                for query in range(self.length - policy.window, self.length):
                    seen, weights = self.weights(reader, head, query)
                    votes[seen] += weights
        padded = np.pad(votes[kept[: -policy.window]], policy.kernel_size // 2)
        return np.convolve(padded, np.ones(policy.kernel_size), "valid")
