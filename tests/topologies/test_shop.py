from datetime import UTC, datetime
from decimal import Decimal

from pipeline.testing import Driver
from topologies.shop import CartEvent, Customer, Order, SendReminder, topology


def order(id, amount, day, hour, minute=0):
    placed_at = datetime(2024, 3, day, hour, minute, tzinfo=UTC)
    return Order(id=id, customer_id=1, amount=Decimal(amount), placed_at=placed_at)


def revenue(driver):
    return {
        (row["country"], f"{row['window_start']:%d %H}"): str(row["revenue"])
        for row in driver.rows("revenue")
    }


def test_revenue_follows_orders_and_customers_across_the_change_to_summer_time():
    driver = Driver(topology, partitions=3)
    for each in order(1, "0.10", 30, 23), order(2, "0.20", 31, 21, 59), order(3, "5.00", 31, 22):
        driver.upsert("orders", each)
    assert revenue(driver) == {(None, "30 23"): "0.30", (None, "31 22"): "5.00"}
    driver.upsert("customers", Customer(id=1, name="Customer 1", country="DE"))
    assert revenue(driver) == {("DE", "30 23"): "0.30", ("DE", "31 22"): "5.00"}
    driver.upsert("customers", Customer(id=1, name="Customer 1", country="FR"))
    driver.delete("orders", Order, 3)
    assert revenue(driver) == {("FR", "30 23"): "0.30"}


def test_a_late_order_joins_two_sessions():
    driver = Driver(topology, partitions=3)
    driver.upsert("orders", order(1, "1.00", 1, 9))
    driver.upsert("orders", order(2, "2.00", 1, 9, 50))
    assert [row["orders"] for row in driver.rows("sessions")] == [1, 1]
    driver.upsert("orders", order(3, "4.00", 1, 9, 25))
    assert [(row["orders"], row["spent"]) for row in driver.rows("sessions")] == [(3, Decimal("7.00"))]


def test_a_cart_with_no_checkout_for_an_hour_gets_one_reminder():
    driver = Driver(topology, partitions=3, now=datetime(2024, 3, 1, 9, tzinfo=UTC))

    def act(cart, action, at=None):
        driver.append("carts", CartEvent(cart_id=cart, customer_id=1, action=action, at=at or driver.now))

    began = driver.now
    act("left", "add")
    act("bought", "add")
    driver.advance("30m")
    act("bought", "checkout")
    driver.advance("25m")
    assert driver.commands("reminders") == []
    driver.advance("10m")
    assert driver.commands("reminders") == [SendReminder(cart_id="left", customer_id=1)]
    act("left", "remove", began.replace(minute=1))
    act("left", "add")
    driver.crash()
    driver.advance("3h")
    assert len(driver.commands("reminders")) == 1
    assert [outcome.status for outcome in driver.outcomes("reminders")] == ["succeeded"]
