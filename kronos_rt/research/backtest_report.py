"""The result of a backtest: its figures, its verdict, and the forms in which it is printed and saved."""

import math
import os
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from kronos_rt.data.clock import DAY
from kronos_rt.data.messages import plural
from kronos_rt.io.files import atomic
from kronos_rt.io.readers.table import timestamps
from kronos_rt.io.writers import printable, save_table, table_format
from kronos_rt.model.label import ModelLabel
from kronos_rt.research.bootstrap import UNKNOWN, Bootstrap, Estimate
from kronos_rt.research.controls import Controls
from kronos_rt.research.gaps import GapReport
from kronos_rt.research.market import format_time
from kronos_rt.research.measures import BETTER, IN_SAMPLE, NO_BETTER, TOO_FEW_DATES, WORSE
from kronos_rt.research.portfolio import Ledger, Strategy, drawdown
from kronos_rt.research.reports import format_estimate, join_words, report_json
from kronos_rt.research.signals import Signals
from kronos_rt.research.study import Study

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_YEAR = 365.25 * DAY
_SHORTEST_ANNUALISED = 30 * DAY
_SAME_RETURN = 1e-12  # Returns that differ by less differ only by rounding.


@dataclass(eq=False)
class Backtest:
    """The result of `backtest`. Printing it gives the main figures, the controls, the closed gaps and the verdict.

    Attributes:
        study: the model, the bars and the options; None for recorded signals.
        traded: the signals. Bar 0 gives the first, and trading starts at bar 1.
        strategy: the portfolio's rules.
        ledger: the record of the portfolio.
        benchmark: [bars], the benchmark's equity.
        has_index: whether the benchmark is an index that the user gave, and not all the symbols at equal weight.
        controls: what the same rules made of other signals.
        gap_report: the gaps that were closed as splits.
        notes: what was left out or assumed.
    """

    study: Study | None
    traded: Signals
    strategy: Strategy
    ledger: Ledger
    benchmark: np.ndarray
    has_index: bool
    controls: Controls
    gap_report: GapReport
    notes: list[str]

    @property
    def timeline(self) -> np.ndarray:
        """The bars' instants."""
        return self.traded.timeline

    @property
    def label(self) -> ModelLabel:
        """What gave the signals."""
        return self.study.runtime.label if self.study else ModelLabel("recorded signals")

    @property
    def in_sample(self) -> bool:
        """Whether the model's folder shows that it was trained on some of these dates."""
        return bool(self.study and self.study.in_sample)

    @property
    def _rivals(self) -> dict[str, np.ndarray]:
        return {"benchmark": self.benchmark, **self.controls.plain}

    @cached_property
    def results(self) -> dict[str, Any]:
        """The figures by name. One with an interval is an `Estimate`.

        An annual figure is the mean for a bar times the number of bars in a year, as in Qlib. Under 30 days it is NaN.
        A `lead` is the portfolio's final equity over another's, less 1.
        """
        equity, controls = self.ledger.equity, self.controls
        # The resamples don't depend on the sampling seed, so that the same signals always get the same verdict.
        bootstrap = Bootstrap(self.timeline[1:])
        rivals = {
            name: {
                "total_return": float(other[-1] - 1),
                "max_drawdown": float(drawdown(other).min()),
                "lead": _lead(bootstrap, equity, other),
            }
            for name, other in self._rivals.items()
        }
        benchmark = rivals.pop("benchmark")
        # Bar 1 only builds the portfolio, so its purchases are not counted as turnover.
        turnover = self.ledger.turnover[2:]
        return {
            "total_return": float(equity[-1] - 1),
            "benchmark_return": benchmark["total_return"],
            "excess_return": benchmark["lead"],
            "max_drawdown": float(drawdown(equity).min()),
            "benchmark_max_drawdown": benchmark["max_drawdown"],
            "max_excess_drawdown": float(drawdown(equity / self.benchmark).min()),
            **self._annual_results(bootstrap),
            "turnover": float(turnover.mean()) if len(turnover) else 0.0,
            "total_cost": float(sum(fill.cost for fill in self.ledger.trades)),
            "trades": len(self.ledger.trades),
            "unfilled_orders": self.ledger.unfilled,
            "bars": len(equity) - 1,
            "controls": rivals,
            "random_signals": {
                "count": len(controls.random),
                "beaten": int(np.count_nonzero(controls.random < equity[-1] - 1 - _SAME_RETURN)),
                "worst_return": float(controls.random.min()),
                "median_return": float(np.median(controls.random)),
                "best_return": float(controls.random.max()),
            },
            "seed_deviation": controls.seed_deviation,
        }

    def _annual_results(self, bootstrap: Bootstrap) -> dict[str, Any]:
        equity, all_bars = self.ledger.equity, self.traded.market.timeline
        bars_per_year = (len(all_bars) - 1) * _YEAR / float(all_bars[-1] - all_bars[0])
        per_year = bars_per_year if self.timeline[-1] - self.timeline[0] >= _SHORTEST_ANNUALISED else math.nan
        returns, benchmark_returns = (values[1:] / values[:-1] - 1 for values in (equity, self.benchmark))
        excess = returns - benchmark_returns
        mean_excess = bootstrap.mean(excess)
        variance = bootstrap.covariance(excess, excess) * len(excess) / max(len(excess) - 1, 1)
        deviation = np.sqrt(np.where(variance > _SAME_RETURN**2, variance, np.nan))
        costs = sum(fill.cost / float(equity[fill.bar - 1]) for fill in self.ledger.trades)
        return {
            "annual_excess_return": bootstrap.estimate(per_year * mean_excess),
            "information_ratio": bootstrap.estimate(math.sqrt(per_year) * mean_excess / deviation),
            "annual_return": per_year * float(returns.mean()),
            "annual_benchmark_return": per_year * float(benchmark_returns.mean()),
            "annual_cost": per_year * costs / len(returns),
            "bars_per_year": bars_per_year,
        }

    def _not_beaten(self) -> list[str]:
        """Return the names of all that the portfolio is not ahead of by more than chance."""
        results = self.results
        leads = {"the benchmark": results["excess_return"]}
        leads |= {name: control["lead"] for name, control in results["controls"].items()}
        names = [name for name, lead in leads.items() if not lead.low > _SAME_RETURN]
        random = results["random_signals"]
        if random["beaten"] < random["count"]:
            names.append(f"{random['count'] - random['beaten']} of the {random['count']} random signals")
        return names

    @property
    def outcome(self) -> str:
        """The verdict in a word or two: "better", "no better", "worse", "in-sample" or "too few dates"."""
        excess: Estimate = self.results["excess_return"]
        if math.isnan(excess.low):
            return TOO_FEW_DATES
        if excess.high < -_SAME_RETURN:
            return WORSE
        if self._not_beaten():
            return NO_BETTER
        return IN_SAMPLE if self.in_sample else BETTER

    @property
    def verdict(self) -> str:
        """A sentence that says whether the portfolio beats the benchmark and every control by more than chance."""
        if self.outcome == NO_BETTER:
            rivals = join_words(self._not_beaten(), "or")
            return f"After costs, the portfolio shows no edge: it is not clearly ahead of {rivals}."
        return {
            TOO_FEW_DATES: "These are too few bars to tell skill from luck.",
            WORSE: "After costs, the portfolio is behind the benchmark by more than chance.",
            IN_SAMPLE: "The portfolio is ahead, but on dates that the model has learnt, so this shows no edge.",
            BETTER: "After costs, the portfolio is better: it beats the benchmark and every control beyond chance.",
        }[self.outcome]

    @property
    def _seed_findings(self) -> list[str]:
        if not self.study:
            return []
        deviation = self.controls.seed_deviation
        if math.isnan(deviation):
            return ["How far the sampling seed moves this is not known: the signals have no standard errors."]
        return [f"The sampling seed alone moves the total return by about {deviation:.2%} (one standard deviation)."]

    @property
    def heading(self) -> str:
        """Two lines that say what was traded, and by which rules. A warning comes first if the run is in-sample."""
        strategy, market = self.strategy, self.traded.market
        benchmark = "the index" if self.has_index else "all symbols at equal weight"
        signals = "; a stream's signals" if self.study and self.study.live else ""
        lines = [
            f"{printable(self.label.name)}: the top {strategy.top} of {plural(len(market.symbols), 'symbol')} "
            f"over {plural(len(self.timeline) - 1, 'bar')}, "
            f"{format_time(self.timeline[1], market.zone)} to {format_time(self.timeline[-1], market.zone)}",
            f"swap up to {strategy.drop}, hold {strategy.hold}, cost {strategy.cost:.2%}; against {benchmark}{signals}",
        ]
        return "\n".join([*(self.study.warnings if self.study else []), *lines])

    def _comparison_table(self) -> str:
        results, random = self.results, self.results["random_signals"]
        figures = {
            "portfolio": (results["total_return"], results["max_drawdown"], UNKNOWN),
            "benchmark": (results["benchmark_return"], results["benchmark_max_drawdown"], results["excess_return"]),
            **{name: tuple(control.values()) for name, control in results["controls"].items()},
        }
        lines = [f"{'':22}total return  largest drawdown  the portfolio's lead (95% interval)"]
        for name, (total, fall, lead) in figures.items():
            lead_text = "" if lead is UNKNOWN else format_estimate(lead, "+.2%")
            lines.append(f"{name:22}{total:12.2%}{fall:18.2%}  {lead_text}".rstrip())
        row = "{median_return:12.2%}{:18}  ahead of {beaten}; they run from {worst_return:.2%} to {best_return:.2%}"
        return "\n".join([*lines, f"{random['count']} random signals".ljust(22) + row.format("", **random)])

    def _other_figures(self) -> str:
        results = self.results
        if math.isnan(results["annual_return"]):
            lines = {"Turnover": "{turnover:.2%} a bar, one way; costs {total_cost:.2%} in all".format(**results)}
        else:
            returns = "{annual_return:.2%}, benchmark {annual_benchmark_return:.2%}".format(**results)
            lines = {
                "Annual return": f"{returns} (not compounded)",
                "Annual excess return": format_estimate(results["annual_excess_return"], ".2%"),
                "Information ratio": format_estimate(results["information_ratio"], ".2f"),
                "Turnover": "{turnover:.2%} a bar, one way; costs {annual_cost:.2%} a year".format(**results),
            }
        return "\n".join(f"{name:22}{text}" for name, text in lines.items())

    def __str__(self) -> str:
        parts = [self.heading, self._comparison_table(), self._other_figures()]
        if len(self.gap_report.gaps):
            parts.append(str(self.gap_report))
        return "\n\n".join([*parts, "\n".join([self.verdict, *self._seed_findings])])

    __repr__ = __str__

    def to_json(self) -> str:
        """Return the settings, the figures, the closed gaps, the verdict and the notes as JSON text."""
        market, gap_report = self.traded.market, self.gap_report
        gaps = gap_report.gaps.assign(timestamp=[time.isoformat() for time in gap_report.gaps["timestamp"]])
        fields = {
            "in_sample": self.in_sample,
            "settings": (self.study.describe_settings() if self.study else {}) | asdict(self.strategy),
            "price_limit": market.price_limit,
            "benchmark": "index" if self.has_index else "equal weight",
            "first_bar": format_time(self.timeline[1], market.zone),
            "last_bar": format_time(self.timeline[-1], market.zone),
            **self.results,
            "closed_gaps": gaps.to_dict("records"),
            "with_gaps_as_returns": {
                "total_return": gap_report.total_return,
                "benchmark_return": gap_report.benchmark_return,
            },
            "outcome": self.outcome,
            "verdict": self.verdict,
            "notes": self.notes,
        }
        return report_json(self.label, fields)

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each bar. The portfolio's `equity`, the `benchmark` and the plain controls start at 1."""
        columns = {
            "timestamp": timestamps(self.timeline, self.traded.market.zone),
            "equity": self.ledger.equity,
            "benchmark": self.benchmark,
            "drawdown": drawdown(self.ledger.equity),
            "turnover": self.ledger.turnover,
            "holdings": self.ledger.holdings,
            **{name.replace(" ", "_"): equity for name, equity in self.controls.plain.items()},
        }
        return pd.DataFrame(columns).assign(**self.label.fields)

    def trades(self) -> pd.DataFrame:
        """Return a row for each fill. Its `value` and `cost` are in units of the starting capital."""
        market = self.traded.market
        frame = pd.DataFrame(self.ledger.trades, columns=["bar", "symbol", "side", "value", "cost"])
        instants = self.timeline[frame.pop("bar").to_numpy(int)]
        frame.insert(0, "timestamp", timestamps(instants, market.zone))
        frame["symbol"] = [market.symbols[column].name or "" for column in frame["symbol"]]
        return frame.assign(**self.label.fields)

    def gaps(self) -> pd.DataFrame:
        """Return a row for each gap that was closed in a holding or in the benchmark, as `GapReport` describes."""
        return self.gap_report.gaps.copy()

    def signals(self) -> pd.DataFrame:
        """Return the signals for Qlib: `score`, indexed by the `datetime` of the last bar seen and by `instrument`."""
        return self.traded.to_frame()

    def save_signals(self, path: str | os.PathLike[str]) -> None:
        """Write `signals()` to a file.

        Args:
            path: a table's file. Parquet keeps the index, and in the other formats it is the first two columns.

        Raises:
            OptionError: if the name does not end in a table format.
        """
        if table_format(path) == "parquet":
            with atomic(path) as staged:
                self.signals().to_parquet(staged)
        else:
            save_table(self.signals().reset_index(), path)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draw the equity beside the benchmark and the controls, its excess over the benchmark, and the drawdowns.

        Args:
            path: a .png, .svg or .pdf file to save them to.

        Returns:
            The matplotlib figure.

        Raises:
            OptionError: if the file's name has another ending.
        """
        from kronos_rt.research import charts  # Importing matplotlib is slow.

        captions = charts.Captions(self.heading, self.label, [self.verdict, *self._seed_findings])
        return charts.plot_backtest(captions, self.to_frame(), self.controls, path)


def _lead(bootstrap: Bootstrap, equity: np.ndarray, other: np.ndarray) -> Estimate:
    """Return the final value of `equity` over that of `other`, less 1, with its interval from the bars' log returns."""
    log_lead = bootstrap.estimate(bootstrap.total(np.diff(np.log(equity / other))))
    return Estimate(*map(math.expm1, log_lead))
