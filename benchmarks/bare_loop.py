"""The floor for anything built on confluent-kafka: take each value, decode nothing, commit nothing."""

import sys

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition


def consume(brokers: str, topic: str, records: int) -> None:
    tuned = {"fetch.queue.backoff.ms": 10, "fetch.wait.max.ms": 50}
    consumer = Consumer({"bootstrap.servers": brokers, "group.id": f"{topic}.bare", **tuned})
    partitions = consumer.list_topics(topic, 10).topics[topic].partitions
    consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in partitions])
    while records > 0:
        records -= len([message.value() for message in consumer.consume(min(records, 8_000), 0.1)])
    consumer.close()


if __name__ == "__main__":
    consume(sys.argv[1], sys.argv[2], int(sys.argv[3]))
