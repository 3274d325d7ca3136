"""What a study has found: in words, as JSON, as `best.toml` and as a page."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.config.file import config_text
from upslope.config.run import RunConfig
from upslope.files import replace_file
from upslope.report.charts import Line, chart
from upslope.report.pages import write_page
from upslope.storage.folder import REPORT
from upslope.text import counted, figure
from upslope.tuning.search import Settings, typed
from upslope.tuning.study import Study, Trial
from upslope.tuning.tuner import Conclusion

BEST_CONFIG = "best.toml"


@dataclass(frozen=True)
class Results:
    """Here a score is the metric's own value, whichever way is better."""

    config: RunConfig
    search: list[str]
    defaults: Settings
    trials: list[Trial]
    importance: dict[str, float]
    conclusion: Conclusion | None
    """None if the study has not finished."""

    @classmethod
    def of(cls, config: RunConfig, study: Study, conclusion: Conclusion | None) -> "Results":
        search = list(map(str, study.search))
        return cls(config, search, study.defaults, study.trials(), study.importance(), conclusion)

    def value(self, score: float | None) -> float | None:
        return None if score is None else self.config.goal.sign * score

    @property
    def is_better(self) -> bool:
        assert self.conclusion is not None
        confirmation = self.conclusion.confirmation
        return confirmation is not None and confirmation.is_better

    @property
    def chosen(self) -> Settings:
        """The winner's settings, unless the defaults did better on the fresh seeds."""
        assert self.conclusion is not None
        confirmation = self.conclusion.confirmation
        is_ahead = confirmation is not None and confirmation.is_ahead
        return self.conclusion.winner.settings if is_ahead else self.defaults

    @property
    def headline(self) -> str:
        fresh = self.conclusion.confirmation if self.conclusion else None
        if fresh is not None and fresh.difference() is None and not fresh.is_better:
            return "Not confirmed"
        return f"{'Better' if self.is_better else 'No better'} than the defaults"

    @property
    def details(self) -> str:
        assert self.conclusion is not None
        if (fresh := self.conclusion.confirmation) is None:
            return f"no other trial of the {len(self.trials):,} came out ahead of them."
        text = f"on {counted(len(fresh.seeds), 'fresh seed')}, "
        if gain := fresh.difference(self.config.goal.sign):
            text += f"{self.config.goal.name} was {figure(gain.policy)} against "
            text += f"{figure(gain.baseline)} ({gain})."
        else:
            text += "the two never both finished."
        for whose, scores in ("The winner", fresh.winner), ("The defaults", fresh.defaults):
            text += f" {whose} failed on {scores.count(None)} of them." * (None in scores)
        if not fresh.is_ahead:
            return f"{text} So {BEST_CONFIG} keeps the defaults."
        doubt = (
            f" {BEST_CONFIG} has the winner, whose lead may be luck: a larger --confirm can tell."
        )
        return text if fresh.is_better else text + doubt

    def as_json(self) -> dict[str, Any]:
        assert self.conclusion is not None
        fresh = self.conclusion.confirmation
        gain = fresh and fresh.difference(self.config.goal.sign)
        return {
            "metric": self.config.metric,
            "trials": list(map(self._trial_json, self.trials)),
            "best": self._trial_json(self.conclusion.winner),
            "better": self.is_better,
            "confirmation": fresh
            and {
                "seeds": fresh.seeds,
                "best": list(map(self.value, fresh.winner)),
                "defaults": list(map(self.value, fresh.defaults)),
                "difference": gain and gain.mean,
                "interval": gain and gain.interval,
            },
            "errors": self.conclusion.errors,
            "importance": self.importance,
        }

    def write(self, folder: Path) -> None:
        if self.conclusion is not None:
            config = self.config.replace(algorithm=self.config.algorithm.replace(**self.chosen))
            heading = f"To train with these settings: upslope train --config {BEST_CONFIG}"
            text = config_text(config, given_only=config.init is not None, heading=heading)
            replace_file(folder / BEST_CONFIG, text.encode())
        finished = [trial for trial in self.trials if trial.state == "finished"]
        numbers = np.array([trial.number for trial in finished])
        scores, sign = np.array([trial.rank[1] for trial in finished]), self.config.goal.sign
        lines = [
            Line(numbers, sign * scores, label="finished trials"),
            Line(numbers, sign * np.maximum.accumulate(scores), label="best so far", series=1),
        ]
        write_page(
            folder / REPORT,
            "study.html",
            study=self,
            name=folder.name,
            history=chart(lines),
            ranked=sorted(self.trials, key=lambda trial: trial.rank, reverse=True),
            typed=typed,
        )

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
