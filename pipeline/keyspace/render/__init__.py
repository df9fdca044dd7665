"""The ops in other spellings. Each renderer is a function of one op."""

from pipeline.keyspace.render.json import to_json
from pipeline.keyspace.render.resp import quote, to_resp

__all__ = ["quote", "to_json", "to_resp"]
