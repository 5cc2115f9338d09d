"""How prompts share a step. A short one passes long ones, and the oldest never stands still."""

from collections.abc import Sequence


def prompt_shares(backlogs: Sequence[int], budget: int) -> list[int]:
    """The tokens that each may compute. backlogs: what is left of each, oldest first. One token alone is free."""
    shares = [int(backlog == 1) for backlog in backlogs]
    if prompts := [i for i, backlog in enumerate(backlogs) if backlog > 1]:
        shares[prompts[0]] = min(backlogs[prompts[0]], -(-budget // 4))
        budget -= shares[prompts[0]]
    for i in sorted(prompts, key=backlogs.__getitem__):
        more = min(backlogs[i] - shares[i], budget)
        shares[i], budget = shares[i] + more, budget - more
    return shares


def is_crowded(backlogs: Sequence[int], length: int, budget: int) -> bool:
    """Whether a new prompt of that length would only wait, and hold cells meanwhile."""
    return sum(min(backlog, budget) for backlog in backlogs if backlog <= 4 * length + budget) > 2 * budget
