"""Tasks, the loop that commits their work to Kafka, and the Faust app that hosts it."""
