"""What the load does about a rate limit, and about vectors whose size changes between replies."""

from tests.measuring.load.bench import measure, prepare
from tests.support.scripted import Scripted, response


def test_the_warm_up_and_the_next_stage_wait_for_a_rate_limit(tmp_path):
    limited = [response(b"", 503, {"Retry-After": "0.2"})]
    with Scripted(lambda call: limited if call.number in (0, 2) else None) as server:
        driver, config = prepare(server.url, requests=1)
        driver.warm_up()
        assert measure(driver, config, tmp_path).stage.errors == {"overloaded": 1}
        driver.wait_for_quota()
        assert measure(driver, config, tmp_path).stage.requests.ok == 1
    times = [call.arrived for call in server.calls]
    assert not driver.warnings and times[1] - times[0] >= 0.2 and times[3] - times[2] >= 0.2


def test_a_vector_of_another_size_than_the_others_is_a_failure(bench):
    run = bench(
        lambda call: [response([[0.125] * (383 if call.number == 2 else 384)])], {"api": "tei"}, job="embed", requests=4
    )
    assert run.stage.errors == {"malformed": 1} and "384 and 383" in run.records[2].message
