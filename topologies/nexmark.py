"""Nexmark's queries about an online auction, q0 to q22. They stay right when events are corrected.

    python -m topologies.nexmark_events 100000 --revised 0.1
    pipeline run topologies/nexmark.py --until-caught-up
    pipeline query topologies/nexmark.py q4

The fields have the suite's own names. Where it leaves a tie open, a last sort key settles it.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from typing import Any

from pipeline import Append, Changelog, Stream, Table, Topology, record


@record("nexmark.Person", primary_key="id", time="dateTime")
class Person:
    id: int
    name: str
    emailAddress: str
    creditCard: str
    city: str
    state: str
    dateTime: datetime
    extra: str


@record("nexmark.Auction", primary_key="id", time="dateTime")
class Auction:
    id: int
    itemName: str
    description: str
    initialBid: int
    reserve: int
    dateTime: datetime
    expires: datetime
    seller: int
    category: int
    extra: str


@record("nexmark.Bid", time="dateTime")
class Bid:
    auction: int
    bidder: int
    price: int
    channel: str
    url: str
    dateTime: datetime
    extra: str


@record("nexmark.Label", primary_key="key")
class Label:
    key: int
    value: str


def count_char(text: str, character: str) -> int:
    return text.count(character)


_BANDS = ("price < 10000", "price >= 10000 AND price < 1000000", "price >= 1000000")


def _by_band(count: str, name: str) -> str:
    bands = (f"{count} FILTER ({band}) AS rank{n}_{name}" for n, band in enumerate(_BANDS, 1))
    return ", ".join([f"{count} AS total_{name}", *bands])


_BIDS = _by_band("count(*)", "bids")
_BIDDERS = _by_band("count(DISTINCT bidder)", "bidders")
_AUCTIONS = _by_band("count(DISTINCT auction)", "auctions")
_DAY, _MINUTE = "strftime(dateTime, '%Y-%m-%d')", "strftime(dateTime, '%H:%M')"
_VALID = "auction a JOIN bid b ON b.auction = a.id AND b.dateTime BETWEEN a.dateTime AND a.expires"
_WINS = "row_number() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.dateTime, b.bidder, b.extra) = 1"

QUERIES = {
    "q0": "SELECT auction, bidder, price, dateTime, extra FROM bid",
    "q1": "SELECT auction, bidder, (0.908 * price)::DECIMAL(23, 3) AS price, dateTime, extra FROM bid",
    "q2": "SELECT auction, price FROM bid WHERE auction % 123 = 0",
    "q3": """
        SELECT p.name, p.city, p.state, a.id FROM auction a JOIN person p ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('OR', 'ID', 'CA')""",
    "q4": f"""
        SELECT category, sum(final) // count(*) AS price
        FROM (SELECT a.category, max(b.price) AS final FROM {_VALID} GROUP BY a.id, a.category)
        GROUP BY category""",
    "q5": """
        SELECT auction, count(*) AS num FROM hop(bid, dateTime, INTERVAL 10 SECOND, INTERVAL 2 SECOND)
        GROUP BY auction, window_start
        QUALIFY rank() OVER (PARTITION BY window_start ORDER BY num DESC) = 1""",
    "q6": f"""
        SELECT seller, avg(price) OVER (PARTITION BY seller ORDER BY dateTime, id ROWS 10 PRECEDING) AS price
        FROM (SELECT a.id, a.seller, b.price, b.dateTime FROM {_VALID} QUALIFY {_WINS})""",
    "q7": """
        SELECT auction, bidder, price, dateTime, extra FROM bid JOIN (
            SELECT max(price) AS highest, window_start, window_end
            FROM tumble(bid, dateTime, INTERVAL 10 SECOND) GROUP BY window_start, window_end
        ) ON price = highest AND dateTime BETWEEN window_end - INTERVAL 10 SECOND AND window_end""",
    "q8": """
        SELECT id, name, window_start
        FROM (SELECT DISTINCT id, name, window_start FROM tumble(person, dateTime, INTERVAL 10 SECOND))
        JOIN (SELECT DISTINCT seller AS id, window_start FROM tumble(auction, dateTime, INTERVAL 10 SECOND))
        USING (id, window_start)""",
    "q9": f"""
        SELECT a.*, b.auction, b.bidder, b.price, b.dateTime AS bid_dateTime, b.extra AS bid_extra
        FROM {_VALID} QUALIFY {_WINS}""",
    "q10": f"SELECT auction, bidder, price, dateTime, extra, {_DAY} AS dt, {_MINUTE} AS hm FROM bid",
    "q11": """
        SELECT bidder, count(*) AS bids, window_start, window_end
        FROM session(bid, dateTime, INTERVAL 10 SECOND, bidder) GROUP BY bidder, window_start, window_end""",
    # The suite cuts these windows by when a bid is read, so no two runs agree. The bid's own time stands in.
    "q12": """
        SELECT bidder, count(*) AS bids, window_start, window_end
        FROM tumble(bid, dateTime, INTERVAL 10 SECOND) GROUP BY bidder, window_start, window_end""",
    "q13": "SELECT auction, bidder, price, dateTime, value FROM labelled",
    "q14": """
        SELECT auction, bidder, 0.908 * price AS price,
            CASE WHEN hour(dateTime) BETWEEN 8 AND 18 THEN 'dayTime'
                WHEN hour(dateTime) <= 6 OR hour(dateTime) >= 20 THEN 'nightTime'
                ELSE 'otherTime' END AS bidTimeType,
            dateTime, extra, count_char(extra, 'c') AS c_counts
        FROM bid WHERE 0.908 * price > 1000000 AND 0.908 * price < 50000000""",
    "q15": f"SELECT {_DAY} AS day, {_BIDS}, {_BIDDERS}, {_AUCTIONS} FROM bid GROUP BY day",
    "q16": f"""
        SELECT channel, {_DAY} AS day, max({_MINUTE}) AS minute, {_BIDS}, {_BIDDERS}, {_AUCTIONS}
        FROM bid GROUP BY channel, day""",
    "q17": f"""
        SELECT auction, {_DAY} AS day, {_BIDS}, min(price) AS min_price, max(price) AS max_price,
            sum(price) // count(*) AS avg_price, sum(price) AS sum_price
        FROM bid GROUP BY auction, day""",
    "q18": """
        SELECT * FROM bid
        QUALIFY row_number() OVER (PARTITION BY bidder, auction ORDER BY dateTime DESC, extra) = 1""",
    "q19": """
        SELECT *, row_number() OVER (PARTITION BY auction ORDER BY price DESC, extra) AS rank_number
        FROM bid QUALIFY rank_number <= 10""",
    "q20": """
        SELECT b.*, itemName, description, initialBid, reserve, a.dateTime AS auction_dateTime, expires,
            seller, category, a.extra AS auction_extra
        FROM bid b JOIN auction a ON b.auction = a.id WHERE a.category = 10""",
    "q21": """
        SELECT auction, bidder, price, channel,
            CASE lower(channel) WHEN 'apple' THEN '0' WHEN 'google' THEN '1' WHEN 'facebook' THEN '2'
                WHEN 'baidu' THEN '3' ELSE regexp_extract(url, '(&|^)channel_id=([^&]*)', 2) END AS channel_id
        FROM bid
        WHERE lower(channel) IN ('apple', 'google', 'facebook', 'baidu')
            OR regexp_matches(url, '(&|^)channel_id=')""",
    "q22": """
        SELECT auction, bidder, price, channel,
            split_part(url, '/', 4) AS dir1, split_part(url, '/', 5) AS dir2, split_part(url, '/', 6) AS dir3
        FROM bid""",
}


def store(name: str, result: Stream[Any]) -> None:
    if name == "q10":
        result.archive(name)
    else:
        result.materialize(name)


def nexmark(
    names: Iterable[str] = QUERIES,
    *,
    append_only: bool = False,
    with_old_rows: bool = False,
    output: Callable[[str, Stream[Any]], None] = store,
    name: str = "nexmark",
) -> Topology:
    """The suite's own input is append-only. Saying so lets steps keep less, and rules out corrections.

    If each correction comes `with_old_rows`, the sources need not keep any.
    """
    topology, merge = Topology(name), Append() if append_only else Changelog() if with_old_rows else None
    topology.source("person", Person, merge=merge, watermark_delay="4s")
    topology.source("auction", Auction, merge=merge, watermark_delay="4s")
    bids = topology.source("bid", Bid, merge=merge, watermark_delay="4s")
    topology.function(count_char)
    for query in names:
        if query == "q13":
            labels = Table(Label, [Label(key=key, value=str(key)) for key in range(10_000)])
            bids.with_columns(key="auction % 10000").join("labelled", labels, on="key")
        output(query, topology.sql(query, QUERIES[query]))
    return topology


topology = nexmark()
