from datetime import datetime, timedelta

import pytest

from pipeline import PipelineError, PublishError
from pipeline.testing import Driver
from tests.testing.samples import NOW, by_minute, drive, event, send, topology_of, windows


def test_a_crash_neither_loses_nor_repeats_anything():
    driver = drive(by_minute(), partitions=3)
    send(driver, 1, 2)
    driver.flush()
    send(driver, 3)
    driver.crash()
    driver.crash()
    assert (windows(driver), len(driver.changes("out"))) == ({0: 3}, 2)


def test_the_wall_clock_moves_only_when_it_is_advanced():
    with drive() as driver:
        send(driver, 1)
        driver.advance("90s")
        assert driver.now == NOW + timedelta(seconds=90)


def test_a_record_too_large_for_kafka_is_refused_to_its_sender():
    with pytest.raises(PublishError, match="too large"):
        drive().append("in", event(group="x" * (2 << 20)))


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: drive().rows("outs"), "Did you mean 'out'"),
        (lambda: drive().append("inn", event()), "Did you mean 'in'"),
        (lambda: drive().metric("lates"), "Did you mean 'late'"),
        (lambda: drive().raw("in", b"", partition=1), "no partition 1"),
        (lambda: drive().advance("soon"), "not a duration"),
        (lambda: drive(partitions=0), "whole number from 1"),
        (lambda: Driver(topology_of(), now=datetime(2024, 1, 1)), "needs a time zone"),
    ],
)
def test_a_mistake_in_a_test_gets_advice(mistake, advice):
    with pytest.raises(PipelineError, match=advice):
        mistake()
