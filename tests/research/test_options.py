"""Unknown options are refused by name, before any work is done."""

import pytest

from kronos_rt import OptionError, Runtime
from kronos_rt.research import backtest, evaluate, simulate


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (Runtime.walk_forward, {"num_samples": 5}, "unknown option `num_samples`: did you mean `samples`?"),
        (Runtime.walk_forward, {"window": 5}, "unknown option `window`: did you mean `windows`?"),
        (Runtime.walk_forward, {"as_of": "2024-03-01"}, "unknown option `as_of`"),
        (Runtime.walk_forward, {"runtime": None}, "unknown option `runtime`"),
        (evaluate, {"quantiles": [0.5]}, "unknown option `quantiles`"),
        (evaluate, {"calender": "XNYS"}, "unknown option `calender`: did you mean `calendar`?"),
        (backtest, {"step": 5}, "unknown option `step`"),
        (backtest, {"costs": 0}, "unknown option `costs`: did you mean `cost`?"),
        (simulate, {"length": 5, "resume": "run"}, "unknown option `resume`"),
    ],
)
def test_an_unknown_option_is_named(rt, function, options, message):
    with pytest.raises(OptionError) as raised:
        function(rt, "never read.csv", **options)
    assert str(raised.value) == message
