"""The search, on a made-up schedule whose speeds are known."""

from nnkiln.schedules.choices import Choices
from nnkiln.tuning.strategy import Climb, Spot, Strategy


def schedule(changes):
    """The other order is three times slower, unless it also gets the right block."""
    choices = Choices(dict(changes), is_lenient=True)
    for question in "tile", "unroll":
        choices.pick(question, range(6))
    is_other = choices.flag("other order", False)
    block = choices.pick("block", (1, 20, 40) if is_other else (1, 2, 3))
    penalty = 0.002 * len(choices.changes)
    return Spot(choices, ({40: 1.1}.get(block, 0.3) if is_other else 1) - penalty)


def test_a_gain_that_takes_two_answers_at_once_is_found():
    climb = Climb(1.0, 1, schedule({}), {frozenset()})
    strategy = Strategy([climb], {})
    for _ in range(25):
        ((_, move),) = strategy.propose(1)
        spot = schedule(move.changes)
        is_better = spot.speedup > climb.best.speedup
        strategy.learn(climb, move, spot.speedup, is_better)
        climb.note(move, spot, is_better)
    assert climb.best.choices.changes == {"other order": "yes", "block": "40"}
