"""How many replicas a target needs, from a capacity that was measured."""

from math import ceil

from msgspec.structs import replace

from txi_backend.config.run import LoadConfig
from txi_backend.core.display import amount, counted
from txi_backend.measuring.store.records import StageLoad
from txi_backend.measuring.store.results import Sizing
from txi_backend.measuring.wording import Verdict, dollars


def size_for(load: LoadConfig, held: StageLoad, requests_per_s: float, *, replicas: int, gpus: int) -> Sizing | None:
    """The fleet for the config's target, if it has one, supposing that each replica adds as much as the others.

    `replicas` on `gpus` in all, at the config's price, held the load `held`, which was `requests_per_s`.
    """
    target, capacity = (load.target_users, held.users) if load.target_users else (load.target_rate, requests_per_s)
    if not (target and capacity):
        return None
    unit = "users" if load.target_users else "requests/s"
    measured = Sizing(replicas, gpus, cost_per_hour=load.price_per_hour, target=target, unit=unit)
    measured.capacity_per_replica, measured.measured_replicas = capacity / replicas, replicas
    return with_replicas(measured, ceil(round(target / measured.capacity_per_replica, 6)))


def with_replicas(sizing: Sizing, count: int) -> Sizing:
    """The same sizing with another number of replicas."""
    return replace(
        sizing,
        replicas=count,
        gpus=sizing.gpus // sizing.replicas * count,
        cost_per_hour=sizing.cost_per_hour and sizing.cost_per_hour / sizing.replicas * count,
        headroom=max(count * sizing.capacity_per_replica / sizing.target - 1, 0.0),
    )


def after_a_miss(sizing: Sizing) -> Sizing:
    """One more replica, since these missed the SLO at the target. So each holds less than its share of that."""
    lowered = replace(sizing, capacity_per_replica=min(sizing.capacity_per_replica, sizing.target / sizing.replicas))
    return with_replicas(replace(lowered, missed_with=sizing.replicas), sizing.replicas + 1)


def sizing_verdict(sizing: Sizing) -> Verdict:
    """The answer in one sentence, and then what it rests on."""
    count, each = sizing.replicas, sizing.gpus // sizing.replicas
    with_spare = with_replicas(sizing, count + sizing.spare_replicas)
    verb = "need" if sizing.unit == "users" and sizing.target != 1 else "needs"
    parts = [
        f"{amount(sizing.target)} {sizing.unit} {verb} {counted(count, 'replica')}"
        + (f" of {counted(each, 'GPU')}" if each else ""),
        f"{with_spare.replicas:,} with a spare",
    ]
    if sizing.cost_per_hour is not None:
        parts.append(f"at {_price(sizing.cost_per_hour)} per hour ({_price(with_spare.cost_per_hour)} with the spare)")
    headline = ", ".join([*parts, f"with {sizing.headroom:.0%} headroom"])
    missed = f"{counted(sizing.missed_with, 'replica')} missed the SLO at that load. " if sizing.missed_with else ""
    if sizing.confirmed:
        return Verdict("good", headline, f"{missed}Confirmed: {counted(count, 'replica')} met the SLO at that load.")
    per_replica = f"{amount(sizing.capacity_per_replica)} {sizing.unit} per replica"
    if count == sizing.measured_replicas:
        basis = f"It follows from their capacity of {per_replica}."
    else:
        way = "up" if count > sizing.measured_replicas else "down"
        basis = f"It is scaled {way} from {counted(sizing.measured_replicas, 'replica')}, at {per_replica}."
    return Verdict("warn", headline, f"{missed}{basis} {sizing.unconfirmed_because or ''}".strip())


def _price(value: float | None) -> str:
    return dollars(value) if not value or value < 1 else f"${value:,.2f}".removesuffix(".00")
