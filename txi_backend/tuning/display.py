"""Shows a tune's work as it goes: a line as each trial begins and ends, and between them a table of the trials."""

from collections.abc import Iterable, Sequence
from math import ceil

from txi_backend.core.display import DASH, counted, number
from txi_backend.core.types import Notice, Reporter
from txi_backend.measuring.compare.ranking import throughput_of
from txi_backend.measuring.store.results import Stage, slo_verdict
from txi_backend.measuring.store.tune_result import TuneResult, TuneTrial
from txi_backend.measuring.wording import load_phrase
from txi_backend.tuning import schedule
from txi_backend.tuning.budget import Budget
from txi_backend.tuning.ranking import counted as counted_trials
from txi_backend.tuning.ranking import leader_of, ranking_of
from txi_backend.tuning.space import SearchSpace, Settings
from txi_backend.tuning.wording import label, minutes
from txi_backend.tuning.workers import Task

_MOST_ENDED = 6
_PER_CHOICE = 2
"""About how many options of each choice a search tries."""


class Display:
    def __init__(self, reporter: Reporter, result: TuneResult, budget: Budget, said: set[str]) -> None:
        self._reporter, self._result, self._budget, self._said = reporter, result, budget, said
        self.is_live = reporter.table is not None
        self._has_forecast, self._best = False, ""

    def say_once(self, line: str) -> None:
        """Every launch repeats the notes and warnings of the first, which would bury the progress."""
        if line not in self._said:
            self._said.add(line)
            self._reporter.say(line)

    def warn_once(self, notice: Notice) -> None:
        if notice.message not in self._said:
            self._said.add(notice.message)
            self._reporter.warn(notice)

    def name_of(self, settings: Settings) -> str:
        return label(settings) if settings else "the default"

    def reporter_for(self, task: Task) -> Reporter:
        def progress(what: str, done: float, total: float | None) -> None:
            task.status = f"{what}: {min(done / total, 1):.0%}" if total else what
            if task.trial and not self.is_live:
                self._reporter.progress(f"[{task.trial.number}]   {what}", done, total)

        def stage(ended: Stage) -> None:
            kept = "within" if ended.valid and slo_verdict([ended]) is not False else "outside"
            pace = f"{number(throughput_of(ended))} {self._result.throughput_unit}"
            task.figure = f"{pace} at {load_phrase(ended.load)}, {kept} the SLO"
            if task.trial and not self.is_live:
                self._reporter.say(f"[{task.trial.number}]   {task.figure}")

        def say(line: str) -> None:
            if not line.startswith("Starting "):
                self.say_once(line)

        return Reporter(say, progress, self.warn_once, stage=stage)

    def began(self, task: Task, notes: Iterable[str]) -> None:
        trial = task.trial
        assert trial
        self._said.update(notes)
        place = f" on GPU {','.join(task.gpus)}" if task.gpus else ""
        left = minutes(self._budget.seconds - self._budget.elapsed_s)
        self._reporter.say(f"[{trial.number}] {label(trial.settings)}{place} ({left} left). {trial.why}")

    def ended(self, trial: TuneTrial, trials: Sequence[TuneTrial]) -> None:
        name = "" if trial.engine else f"{label(trial.settings)}. "  # One that was never launched has had no line.
        outcome = {"measured": "", "pruned": "Not measured: "}.get(trial.outcome, f"{trial.outcome.capitalize()}: ")
        answers = {"same": " Its answers are the same.", "close": " Its answers are close to the reference's."}
        judged = answers.get(trial.answers or "", "") if trial.outcome == "measured" and not trial.confirms else ""
        self._reporter.say(f"[{trial.number}] {name}{outcome}{trial.reason}{judged}")
        ranked = ranking_of(trials)
        if (leader := leader_of(ranked)) and label(leader.settings) != self._best:
            self._best = label(leader.settings)
            default = next((each for each in ranked if not each.settings and leader.settings), None)
            gain = f" ({leader.score / default.score - 1:+.0%})" if default else ""
            pace = f"{number(leader.score / leader.trial.pool_share)} {self._result.score_unit}"
            self._reporter.say(f"Best so far: {self._best}, about {pace}{gain}")

    def forecast(self, trials: Sequence[TuneTrial], status: schedule.BudgetStatus, space: SearchSpace) -> None:
        """Say how far the budget will go, once a trial has shown how long one takes."""
        if self._has_forecast or not (pace := schedule.pace_of(trials)).screening_s:
            return
        self._has_forecast = True
        widest = max(map(space.choices, space.own), key=len, default={})
        wanted = 2 + sum(min(len(options), _PER_CHOICE) for options in widest.values()) + _PER_CHOICE * len(space.own)
        wanted = min(wanted, 1 + 2 * len(space.options()))
        kept_s = self._budget.left_s - status.left_s
        fitting = max(schedule.setups_within(status.total_s - kept_s, pace, status.parallelism), status.launches)
        fitting = min(fitting, int(min(status.max_launches, 1e9)))
        opening = f"A trial takes about {minutes(pace.screening_s)}, so this tune has room for about "
        enough_m = ceil((schedule.budget_for(wanted, pace, status.parallelism) + kept_s) / 60)
        advice = f"About {wanted} are worth trying."
        if enough_m * 60 > status.total_s:
            advice += f" To try them and confirm the gain would take about --budget {enough_m}m."
        self._reporter.say(f"{opening}{counted(fitting, 'set-up')}. {advice}")

    def draw(self, tasks: Sequence[Task]) -> None:
        """The best trials that have ended, and every one that is running."""
        if not self._reporter.table:
            return
        rows, unit = [["Trial", "Set-up", "State", "Result"]], self._result.score_unit
        ranked = ranking_of(counted_trials(self._result.trials))
        leader = leader_of(ranked)
        for each in ranked[:_MOST_ENDED]:
            pace = f"about {number(each.score / each.trial.pool_share)} {unit}"
            rows.append([str(each.trial.number), label(each.settings), "leads" if each is leader else "done", pace])
        for task in tasks:
            if trial := task.trial:
                rows.append([str(trial.number), label(trial.settings), task.status, task.figure or DASH])
        self._reporter.table(f"{minutes(self._budget.seconds - self._budget.elapsed_s)} left", rows)
