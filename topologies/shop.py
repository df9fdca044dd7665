"""A shop's revenue by country and local day, its customers' bursts of orders, and reminders of carts.

Amend or cancel an order, or move a customer to another country, and the days concerned correct themselves.
"""

import logging
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from pipeline import Append, Calendar, Count, CountDistinct, Last, Precision, Session, Sum, Topology, record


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


@record("shop.CartEvent", partition_by="cart_id", time="at")
class CartEvent:
    cart_id: str
    customer_id: int
    action: Literal["add", "remove", "checkout"]
    at: datetime


@record("shop.SendReminder", partition_by="customer_id")
class SendReminder:
    cart_id: str
    customer_id: int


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


def reminder(cart: Any) -> SendReminder | None:
    if cart.last_action == "checkout":
        return None
    return SendReminder(cart_id=cart.cart_id, customer_id=cart.customer_id)


# A session comes out once its cart has been quiet for an hour. A late event corrects it, hence `once_per`.
carts = topology.source("carts", CartEvent, merge=Append())
quiet = carts.aggregate(
    "quiet_carts",
    by=("cart_id", "customer_id"),
    window=Session("1h"),
    emit="after_watermark",
    last_action=Last("action"),
)
quiet.to_commands("reminders", reminder, once_per="cart_id", max_age="1d", delivery="at_most_once", ttl="6h")


@topology.command("reminders", SendReminder)
def send_reminder(command: SendReminder) -> None:
    logging.getLogger("shop").info("Reminding customer %d of cart %s", command.customer_id, command.cart_id)
