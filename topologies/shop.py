"""A shop's revenue by country and local day, and its customers' bursts of orders.

Amend or cancel an order, or move a customer to another country, and the days concerned correct themselves.
"""

from datetime import datetime
from decimal import Decimal
from typing import Annotated

from pipeline import Calendar, Count, CountDistinct, Precision, Session, Sum, Topology, record


@record("shop.Customer", primary_key="id")
class Customer:
    id: int
    name: str
    country: str


@record("shop.Order", primary_key="id", time="placed_at")
class Order:
    id: int
    customer_id: int
    amount: Annotated[Decimal, Precision(18, 2)]
    placed_at: datetime


topology = Topology("shop")
customers = topology.source("customers", Customer)
orders = topology.source("orders", Order)

# A left join, so that an order which comes before its customer is counted meanwhile, under no country.
sales = orders.join("sales", customers, on={"customer_id": "id"}, how="left")
daily = sales.aggregate(
    "daily",
    by="country",
    window=Calendar("day", tz="Europe/Berlin"),
    revenue=Sum("amount"),
    orders=Count(),
    customers=CountDistinct("customer_id"),
)
daily.materialize("revenue")

visits = orders.aggregate(
    "visits", by="customer_id", window=Session("30m"), orders=Count(), spent=Sum("amount")
)
visits.materialize("sessions")
