"""`run_trial`, which every benchmark, matrix and tune calls for each of its trials."""

from txi_backend.answers.checker import AnswerCheck
from txi_backend.core.deadline import Deadline, Stopped
from txi_backend.core.types import Notice, Reporter
from txi_backend.errors import LaunchError, TxiError
from txi_backend.measuring.steps import Loads
from txi_backend.measuring.store.results import Report, Stage
from txi_backend.measuring.wording import load_phrase
from txi_backend.running.hangs import Silence
from txi_backend.running.testbed import Load, Server, Servers
from txi_backend.running.trial import Trial


def run_trial(
    trial: Trial,
    loads: Loads | None,
    servers: Servers,
    deadline: Deadline,
    reporter: Reporter,
    answers: AnswerCheck | None = None,
) -> Report:
    """Get the trial's server, run the stages that `loads` chooses, and check its answers.

    The report is judged and saved however that ends, even on Ctrl-C. A failure becomes `trial.error`, and the deadline
    sets `trial.stopped`. Another call goes on where this one ended; without `loads`, it only checks the answers.
    """
    trial.error, trial.stopped = None, False
    try:
        server = servers.switch_to(trial.variant, deadline, reporter)
    except TxiError as error:
        trial.fail(error)
        return trial.report
    except Stopped:
        trial.stopped = True
        return trial.report
    silence = Silence(deadline.now)
    reporter, measured = silence.watching(reporter), trial.report.complete
    with trial.attempt(server.facts, server.startup, server.log):
        try:
            if loads:
                measured = _measure(trial, loads, server, deadline, reporter)
            if answers and measured:
                run = trial.variant.run_for(server.job)
                trial.report.verification = server.check_answers(answers, run, deadline, reporter)
            trial.report.complete = measured
        except Stopped:
            trial.stopped = True
            silence.check(trial)
    if isinstance(trial.error, LaunchError):
        servers.close()  # The next trial gets a new one.
    return trial.report


def _measure(trial: Trial, loads: Loads, server: Server, deadline: Deadline, reporter: Reporter) -> bool:
    """Run stages until none is left. Returns false if the run was given up because the server stopped answering."""
    trial.drop_unfinished_stage()
    with server.open_load(trial, deadline, reporter) as load:
        report, run, began, warm = trial.report, load.run, deadline.now(), False
        while step := loads.next_step(report, run, deadline.now() - began, deadline.left_s):
            if not warm:
                load.warm_up()
                warm = True
            reporter.stage(stage := load.measure(step))
            if cause := _reason_to_give_up(stage, report, loads, load):
                trial.give_up(Notice("run_stopped", f"txi gave the run up at {load_phrase(stage.load)}. {cause}"))
                return False
        if count := loads.burst(report, run):
            trial.burst_error = load.try_requests(count, at_once=True) if count > 1 else None
            when = "when as many requests as its capacity came at once" if trial.burst_error else "after its load"
            server.check_responsive(when, run.load.request_timeout, deadline, grace_s=int(bool(trial.burst_error)))
    loads.conclude(report, run)
    return True


def _reason_to_give_up(stage: Stage, report: Report, loads: Loads, load: Load) -> str | None:
    causes, run = {notice.code: notice.message for notice in stage.warnings}, load.run
    if not (cause := causes.get("server_stopped") or (not stage.requests.unmeasured and causes.get("no_results"))):
        return None
    # A search overloads the server on purpose, and goes on if it recovers.
    recovered = (run.load.search or set(stage.errors) == {"overloaded"}) and not load.try_requests(1)
    more_to_do = run.load.search or loads.next_step(report, run)
    return cause if not recovered and (more_to_do or "server_stopped" in causes) else None
