"""The queue limit that a tune may put in best.yaml, for the engines that would otherwise queue without end."""

import pytest

from tests.conformance.subjects import NAME, for_each, subjects
from tests.support.router import haproxy
from txi_backend import benchmark, serve
from txi_backend.config.server import AttachConfig
from txi_backend.protocols.servers import wire_facts

pytestmark = for_each(subjects(first_job=True))


def test_requests_over_the_limit_are_refused_and_those_within_it_are_served(subject):
    if subject.dialect != "openai":
        pytest.skip("this engine's limit is tested with its endpoint")
    if subject.runtime == "process" and not wire_facts(subject.engine).limits_queue:
        haproxy()
    lengths = {"input_tokens": 8, "output_tokens": 32, "warmup": 0}
    with subject.up(max_concurrent_requests=3, max_batch_size=2), serve(AttachConfig(name=NAME)) as server:
        (over,) = benchmark(server, concurrency=12, requests=12, **lengths).stages
        (within,) = benchmark(server, concurrency=2, requests=4, **lengths).stages
    assert set(over.errors) == {"overloaded"} and over.requests.ok >= 3
    assert (within.errors, within.requests.ok) == ({}, 4)
