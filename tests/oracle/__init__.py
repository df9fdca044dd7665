"""Random topologies and histories, with the answers that DuckDB gives for them.

`cases.draw_case(seed)` knows nothing of the driver. A case's `steps` are plain JSON, from which
`building.build` makes the topology in any process, and `case.publish` takes any publisher.
"""
