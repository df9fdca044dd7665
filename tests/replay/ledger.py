"""Orders by customer, for tests that change the code. The file is copied with its constants edited."""

from datetime import datetime

from pipeline import Count, Sum, Topology, record

FEE = 0  # anything else is a bug
ARCHIVED = False
HISTORY = False


@record("ledger.Order", primary_key="id", time="at")
class Order:
    id: int
    customer: str
    amount: int
    at: datetime


def charge(order):
    return Order(id=order.id, customer=order.customer, amount=order.amount + FEE, at=order.at)


topology = Topology("ledger")
orders = topology.source("orders", Order)
if ARCHIVED:
    orders.archive("orders")
totals = orders.map(charge).aggregate("by_customer", by="customer", orders=Count(), total=Sum("amount"))
totals.materialize("totals", history=HISTORY)
totals.to_topic("totals")
