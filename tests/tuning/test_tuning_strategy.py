"""The search, on a made-up schedule whose speeds are known."""

from nnkiln.schedules.choices import Choices
from nnkiln.tuning.strategy import Config, SearchState, Strategy


def schedule(changes):
    """The other order is three times slower, unless it also gets the right block."""
    choices = Choices(dict(changes))
    for knob in "tile", "unroll":
        choices.pick(knob, range(6))
    is_other = choices.flag("other order", False)
    block = choices.pick("block", (1, 20, 40) if is_other else (1, 2, 3))
    penalty = 0.002 * len(choices.changes)
    return Config(choices, ({40: 1.1}.get(block, 0.3) if is_other else 1) - penalty)


def test_a_gain_that_takes_two_knobs_at_once_is_found():
    state = SearchState(1.0, 1, schedule({}), {frozenset()})
    strategy = Strategy([state], {})
    for _ in range(25):
        ((_, move),) = strategy.propose(1)
        config = schedule(move.changes)
        is_better = config.speedup > state.best.speedup
        strategy.learn(state, move, config.speedup, is_better)
        state.note(move, config, is_better)
    assert state.best.choices.changes == {"other order": "yes", "block": "40"}
