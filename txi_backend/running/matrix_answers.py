"""`bench --verify`: compares each variant's answers with those of the matrix's first."""

from contextlib import suppress
from dataclasses import dataclass

from txi_backend.answers.recording import Recording
from txi_backend.answers.storage import load_recording, save_recording
from txi_backend.answers.verdict import judge
from txi_backend.core.types import Reporter
from txi_backend.errors import InputError
from txi_backend.measuring.store.verification import Verification
from txi_backend.measuring.workloads.workload import longest_request
from txi_backend.running.ready_server import ReadyServer
from txi_backend.running.reference_answers import judge_candidate, record_reference
from txi_backend.running.trial import Trial

ANSWERS = "answers.json"
"""The reference's recording, in the first variant's folder, from which a resumed run goes on."""


@dataclass
class MatrixAnswers:
    """Call `check` after each trial's load, while its server is up. The first trial must come first."""

    trials: list[Trial]
    tolerance: float
    recording: Recording | None = None

    def load(self) -> None:
        """Read the recording that an earlier attempt or another job has saved."""
        first = self.trials[0]
        if first.report.complete and first.report.verification and first.report.verification.passed:
            with suppress(InputError):  # The first variant then records them again.
                self.recording = load_recording(first.folder / ANSWERS)

    def resume(self) -> None:
        """Reopen the trials that still lack a verdict against the saved recording."""
        self.load()
        first = self.trials[0]
        for trial in self.trials:
            done = trial.report.verification
            if not (self.recording and done and done.verdict and (trial is first or done.tolerance == self.tolerance)):
                trial.report.complete = False
                trial.report.verification = None

    def check(self, reporter: Reporter, trial: Trial, server: ReadyServer) -> None:
        run = trial.variant.run_for(server.target.job)
        if trial is self.trials[0]:
            result = self._record(trial, server, reporter)
        elif self.recording:
            result = judge_candidate(self.recording, server, reporter, run=run, tolerance=self.tolerance)
        else:
            result = Verification(reason="The first variant failed, so there are no answers to compare with.")
        trial.report.verification = result

    def _record(self, trial: Trial, server: ReadyServer, reporter: Reporter) -> Verification:
        """Record at the longest workload that this server was launched for."""
        job, own = server.target.job, trial.variant
        sharing = [each.variant for each in self.trials if each.variant.run.server == own.run.server]
        runs = [variant.run_for(job) for variant in sharing if variant.demand == own.demand]
        run = max(runs, key=lambda run: longest_request(run.workload, job) or 0)
        self.recording = record_reference(server, run, reporter)
        save_recording(trial.folder / ANSWERS, self.recording)
        result = judge(self.recording, self.recording.repeats, self.tolerance)
        result.is_reference, result.worst = True, []
        if result.passed:
            result.verdict, result.reason = "same", f"The reference. It agrees with itself on {result.agreement:.1%}."
        return result
