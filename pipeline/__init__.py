"""Stream processing on Kafka whose results correct themselves."""
