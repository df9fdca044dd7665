"""Departures from each airport, by the hour. Delayed flights move between hours, and cancelled ones leave."""

from datetime import datetime

from pipeline import Avg, Count, Max, Topology, Tumbling, record


@record("flights.Flight", version=1, primary_key="flight", time="departs_at")
class Flight:
    flight: str
    carrier: str
    origin: str
    dest: str
    departs_at: datetime
    delay_min: int | None
    distance: int


topology = Topology("flights")
flights = topology.source("flights", Flight)
hourly = flights.aggregate(
    "hourly",
    by="origin",
    window=Tumbling("1h"),
    flights=Count(),
    avg_delay=Avg("delay_min"),
    max_delay=Max("delay_min"),
)
hourly.materialize("departures")
