"""What a study has found: in words, as JSON, as `best.toml` and as a page.

The study works with *scores*, of which higher is always better. People are shown *values*, which
are the metric's own: a score, negated if the metric is one to minimize.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.config.file import config_text
from upslope.config.run import RunConfig
from upslope.files import replace_file
from upslope.portable.wording import counted
from upslope.report.charts import Curve, chart
from upslope.report.pages import write_page
from upslope.storage.folder import REPORT
from upslope.text import figure
from upslope.tuning.search import Settings, spell_value
from upslope.tuning.study import Study, Trial, finished_among
from upslope.tuning.tuner import Conclusion, Confirmation, Scores

BEST_CONFIG = "best.toml"


@dataclass(frozen=True)
class Results:
    """All that is shown of a study. If it has not finished, only `write` may be used."""

    config: RunConfig
    search: list[str]
    defaults: Settings
    trials: list[Trial]
    importance: dict[str, float]
    conclusion: Conclusion | None
    """None if the study has not finished."""

    @classmethod
    def of(cls, config: RunConfig, study: Study, conclusion: Conclusion | None) -> "Results":
        """Read the results out of the study, so that they outlast its database connection."""
        search = [str(dimension) for dimension in study.search]
        return cls(config, search, study.defaults, study.trials(), study.importance(), conclusion)

    def value(self, score: float | None) -> float | None:
        """Turn a score into the metric's own value. None, for a run that failed, stays None."""
        if score is None:
            return None
        return self.config.goal.sign * score

    @property
    def is_better(self) -> bool:
        """Whether fresh seeds have confirmed that the winner beats the defaults."""
        return self._confirmation is not None and self._confirmation.is_better

    @property
    def chosen(self) -> Settings:
        """The winner's settings if it was ahead on the fresh seeds, and otherwise the defaults."""
        assert self.conclusion is not None
        if self._confirmation is not None and self._confirmation.is_ahead:
            return self.conclusion.winner.settings
        return self.defaults

    @property
    def headline(self) -> str:
        """The verdict, in a few words."""
        if self.is_better:
            return "Better than the defaults"
        if self._confirmation is not None and self._confirmation.difference() is None:
            return "Not confirmed"
        return "No better than the defaults"

    @property
    def details(self) -> str:
        """The evidence for the verdict, to follow the headline and a colon."""
        confirmation = self._confirmation
        if confirmation is None:
            return f"no other trial of the {len(self.trials):,} came out ahead of them."

        text = f"on {counted(len(confirmation.seeds), 'fresh seed')}, "
        gain = confirmation.difference(self.config.goal.sign)
        if gain is None:
            text += "the two never both finished."
        else:
            text += f"{self.config.goal.name} was {figure(gain.policy)} against "
            text += f"{figure(gain.baseline)} ({gain})."

        if None in confirmation.winner:
            text += f" The winner failed on {confirmation.winner.count(None)} of them."
        if None in confirmation.defaults:
            text += f" The defaults failed on {confirmation.defaults.count(None)} of them."

        if not confirmation.is_ahead:
            text += f" So {BEST_CONFIG} keeps the defaults."
        elif not confirmation.is_better:
            text += f" {BEST_CONFIG} has the winner, whose lead may be luck: "
            text += "a larger --confirm can tell."
        return text

    def as_json(self) -> dict[str, Any]:
        """Return what `upslope tune --json` prints of the study."""
        assert self.conclusion is not None
        return {
            "metric": self.config.metric,
            "trials": [self._trial_json(trial) for trial in self.trials],
            "best": self._trial_json(self.conclusion.winner),
            "better": self.is_better,
            "confirmation": self._confirmation_json(),
            "errors": self.conclusion.errors,
            "importance": self.importance,
        }

    def write(self, folder: Path) -> None:
        """Write the study's page into the folder, and `best.toml` too if the study has finished."""
        if self.conclusion is not None:
            replace_file(folder / BEST_CONFIG, self._best_config_text().encode())
        write_page(
            folder / REPORT,
            "study.html",
            study=self,
            name=folder.name,
            history=chart(self._history_lines()),
            ranked=sorted(self.trials, key=lambda trial: trial.rank, reverse=True),
            typed=spell_value,
        )

    @property
    def _confirmation(self) -> Confirmation | None:
        """The finished study's confirmation, or None if the defaults won."""
        assert self.conclusion is not None
        return self.conclusion.confirmation

    def _best_config_text(self) -> str:
        """Write a config file for `upslope train`, with the chosen settings."""
        config = self.config.replace(algorithm=self.config.algorithm.replace(**self.chosen))
        heading = f"To train with these settings: upslope train --config {BEST_CONFIG}"
        # A policy given as `init` may replace the defaults, so they are not written out then.
        return config_text(config, given_only=config.init is not None, heading=heading)

    def _history_lines(self) -> list[Curve]:
        """Return the chart's lines: each finished trial's value, and the best value so far."""
        numbers = []
        scores = []
        for trial in finished_among(self.trials):
            numbers.append(trial.number)
            scores.append(trial.rank.score)
        values = self.config.goal.sign * np.array(scores)
        best_values = self.config.goal.sign * np.maximum.accumulate(scores)
        return [
            Curve(np.array(numbers), values, label="finished trials"),
            Curve(np.array(numbers), best_values, label="best so far", series=1),
        ]

    def _values(self, scores: Scores) -> list[float | None]:
        return [self.value(score) for score in scores]

    def _confirmation_json(self) -> dict[str, Any] | None:
        """Return the values on the fresh seeds and the winner's lead, or None if there are none."""
        confirmation = self._confirmation
        if confirmation is None:
            return None
        fields: dict[str, Any] = {
            "seeds": confirmation.seeds,
            "best": self._values(confirmation.winner),
            "defaults": self._values(confirmation.defaults),
            "difference": None,
            "interval": None,
        }
        gain = confirmation.difference(self.config.goal.sign)
        if gain is not None:
            fields["difference"] = gain.mean
            fields["interval"] = gain.interval
        return fields

    def _trial_json(self, trial: Trial) -> dict[str, Any]:
        return {
            "number": trial.number,
            "state": trial.state,
            "default": trial.is_default,
            "settings": trial.settings,
            "score": self.value(trial.result.score),
            "seconds": trial.result.seconds,
            "error": trial.result.error,
        }
