"""The loop of a tune: keep the GPUs busy with the most valuable launches, confirm the leader alone, and test it."""

from txi_backend.tuning import schedule
from txi_backend.tuning.final_checks import FinalChecks
from txi_backend.tuning.launcher import Launcher
from txi_backend.tuning.scheduler import Scheduler
from txi_backend.tuning.state import TuneState


def tune(state: TuneState, scheduler: Scheduler) -> None:
    """Fill in `state.result`. However it ends, every server is removed and the best so far is saved."""
    result, budget = state.result, state.budget
    launcher = Launcher(state, scheduler)
    try:
        while not (ending := _begin_trials(state, scheduler, launcher)) or state.workers.open:
            state.wait()
        result.ended_by = ending
        state.fetcher.close()  # The last launches have the machine to themselves.

        while not budget.signal and (launch := schedule.next_confirmation(state.ended(), state.budget_status())):
            launcher.confirm(launch)
            state.wait_for_all()

        FinalChecks(state, scheduler).run()
    finally:
        state.fetcher.close()
        state.workers.close()
        if budget.signal:
            result.ended_by, result.signal = "interrupt", budget.signal
        scheduler.proposals()  # The verdict names those that are left.
        state.save()


def _begin_trials(state: TuneState, scheduler: Scheduler, launcher: Launcher) -> schedule.Ending | None:
    """Begin as many trials as there is room for. Returns why there will be no more, if that is so for now."""
    if state.budget.signal:
        return "budget"
    while proposals := scheduler.proposals():
        if ending := schedule.what_ends_the_search(state.ended(), state.budget_status()):
            return ending
        state.fetcher.fetch_for((each.candidate for each in proposals[: state.at_once + 1]), state.budget.deadline)
        if not (chosen := scheduler.next_launch(proposals)):
            return None
        launcher.screen(*chosen)
    return "search"
