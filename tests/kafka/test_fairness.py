"""Which partitions get lanes and turns, on a clock of the test's own."""

from pipeline.kafka.fairness import LANES, LONG_BACKLOG, TURN_SECONDS, Fairness

LONG = 10 * LONG_BACKLOG


def test_long_backlogs_get_a_lane_each_and_the_one_being_read_stays_where_it_is():
    fairness = Fairness(lambda: {"a": LONG, "b": LONG, "c": LONG, "short": 5}, 0)
    fairness.note({"b"}, True, 0)
    assert fairness.lanes == {"b": 0, "a": 1, "c": 2}


def test_lane_0_is_never_left_to_idle_partitions_and_lanes_end_with_the_backlog():
    fairness = Fairness(lambda: backlogs, 0)
    backlogs = {"a": LONG, "b": LONG, "c": LONG}
    fairness.note({"a"}, True, 0)
    backlogs = {"b": 1, "c": 2}
    fairness.note({"b", "c"}, True, 0.2)
    assert fairness.lanes == {"b": 1, "c": 0}
    fairness.note({"b"}, False, 0.4)
    assert fairness.lanes == {}


def test_each_of_many_partitions_has_a_turn_though_the_client_serves_only_the_first_of_a_lane():
    backlogs, served = dict.fromkeys(range(3 * LANES), LONG), set()
    fairness = Fairness(lambda: backlogs, 0)
    for turn in range(len(backlogs)):
        firsts = {fairness.lanes.get(at, 0): at for at in reversed(backlogs) if at not in fairness.resting}
        served.update(firsts.values())
        fairness.note(set(firsts.values()), True, turn * TURN_SECONDS)
        assert len(fairness.lanes) == LANES and not any(map(fairness.lanes.get, fairness.resting))
    assert served == backlogs.keys()


def test_nothing_rests_for_a_record_that_has_just_come_or_for_long_if_none_comes():
    fairness = Fairness(lambda: {"a": LONG, "b": LONG, "behind an open transaction": 1}, 0)
    fairness.note({"a", "b"}, True, TURN_SECONDS)
    assert fairness.resting == set()
    fairness.note({"a", "b"}, True, 2 * TURN_SECONDS)
    assert fairness.resting == {"a"}
    fairness.note({"b"}, True, 2 * TURN_SECONDS + 0.2)
    assert fairness.resting == set()
