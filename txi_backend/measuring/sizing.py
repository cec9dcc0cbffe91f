"""How many replicas a target needs, from a capacity that was measured."""

from collections.abc import Iterator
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
    """One more replica, since these missed the SLO at the target. The search's capacity did not scale, so it goes."""
    count = sizing.replicas + 1
    missed = replace(sizing, missed_with=sizing.replicas, is_upper_bound=False)
    return replace(with_replicas(missed, count), capacity_per_replica=sizing.target / count, headroom=0.0)


def sizing_verdict(sizing: Sizing) -> Verdict:
    """The answer in one sentence, and then what it rests on."""
    headline, detail = _headline(sizing), " ".join(filter(None, _basis(sizing)))
    return Verdict("good" if sizing.confirmed else "bad" if sizing.fell_short else "warn", headline, detail)


def _headline(sizing: Sizing) -> str:
    count, each = sizing.replicas, sizing.gpus // sizing.replicas
    bound, headroom = "", f"with {sizing.headroom:,.0%} headroom"
    if sizing.missed_with and sizing.confirmed:
        headroom = f"with under {ceil(100 / sizing.missed_with)}% headroom"
    elif sizing.missed_with:
        bound, headroom = "at least ", ""
    elif sizing.is_upper_bound:
        bound, headroom = "at most " * (count > 1), f"with at least {sizing.headroom:,.0%} headroom"
    with_spare = with_replicas(sizing, count + sizing.spare_replicas)
    verb = "need" if sizing.unit == "users" and sizing.target != 1 else "needs"
    parts = [
        f"{amount(sizing.target)} {sizing.unit} {verb} {bound}{counted(count, 'replica')}"
        + (f" of {counted(each, 'GPU')}" if each else ""),
        f"{with_spare.replicas:,} with a spare",
    ]
    if sizing.cost_per_hour is not None:
        parts.append(f"at {_price(sizing.cost_per_hour)} per hour ({_price(with_spare.cost_per_hour)} with the spare)")
    return ", ".join(filter(None, [*parts, headroom]))


def _basis(sizing: Sizing) -> Iterator[str | None]:
    count, measured = sizing.replicas, sizing.measured_replicas
    per_replica = f"{amount(sizing.capacity_per_replica)} {sizing.unit} per replica"
    if sizing.missed_with:
        yield f"{counted(sizing.missed_with, 'replica')} missed the SLO at that load."
    if sizing.confirmed:
        yield f"Confirmed: {counted(count, 'replica')} met the SLO at that load."
    elif sizing.missed_with:
        yield f"No run has shown that {count:,} meet it."
    elif count == measured:
        yield f"It follows from the measured capacity of {per_replica}."
    else:
        way = "up" if count > measured else "down"
        yield f"It is scaled {way} from {counted(measured, 'replica')}, at {per_replica}."
    yield sizing.unconfirmed_because
    if sizing.is_upper_bound:
        yield "The search did not find the server's limit, so a replica may hold more; its warnings say why."


def _price(value: float | None) -> str:
    return dollars(value) if not value or value < 1 else f"${value:,.2f}".removesuffix(".00")
