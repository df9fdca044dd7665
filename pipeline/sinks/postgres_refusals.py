"""What PostgreSQL will not take, and the cure for each refusal."""

import psycopg

from pipeline.sinks.contract import SinkError, SinkUnavailable
from pipeline.sinks.layout import RENAME_FIELD, RENAME_TABLE, RESERVED, Layout

_LONGEST_NAME = 63
_WIDEST_KEY = 32
_SYSTEM_COLUMNS = ("tableoid", "xmin", "cmin", "xmax", "cmax", "ctid")
# Bad data, a constraint, a limit such as the size of an index entry, and RAISE in a trigger.
_BAD_CONTENT = ("22", "23", "54000", "P0001")

_DOWN = "Check that it is running, and the host and port in the URL."
_BLOCKED = "Look in pg_stat_activity for a session that holds a lock on it, or that overloads the server."
_LOGIN = "Check the user and password in the URL, and that pg_hba.conf admits them from this host."
_REFERENCED = "Drop the foreign key that refers to it: a projection's rows can go at any time."
_BY_HAND = "Undo what was changed in the table by hand, or drop the table so that it is rebuilt."

# By SQLSTATE or its class. The first that matches applies.
_PASSING = {
    "53100": "Free some space on its disk.",
    "53300": "Close other connections, or raise max_connections or the user's connection limit.",
    "53": "Give the server more memory, or raise the limit that it names.",
    "25006": "Point the URL at the primary server, or turn default_transaction_read_only off.",
    "25P03": "This process stalled inside a transaction. Check that it is not short of CPU or memory.",
    **dict.fromkeys(("40", "55P03", "57014"), _BLOCKED),
    **dict.fromkeys(("08", "57"), _DOWN),
    "58": "Check the server's disk and its log.",
}
_LASTING = {
    "42501": "Grant the user CREATE and USAGE on the schema (CREATE on the database, if the schema is new), "
    "and make it the owner of this table, _pipeline_tables and _pipeline_positions.",
    "2BP01": "Drop what depends on it, and create that again once the table has been rebuilt.",
    **dict.fromkeys(("23503", "23001", "0A000"), _REFERENCED),
    **dict.fromkeys(("42710", "42P07", "42939"), RENAME_TABLE),
    "54011": "Dropped columns count too, so drop the table, and it will be rebuilt.",
}
# libpq gives no code for a failure to connect, so these go by its words.
_LASTING_WORDS = {
    **dict.fromkeys(("authentication failed", "no password supplied", "pg_hba.conf"), _LOGIN),
    "not permitted to log in": "Give the user LOGIN with ALTER ROLE.",
    "permission denied for database": "Grant the user CONNECT on the database.",
    "certificate": "Check sslmode, sslrootcert and the host name in the URL.",
    "does not support SSL": "Turn on ssl in the server, or change sslmode in the URL.",
    "does not exist": "Create it, or correct its name in the URL.",
    "invalid ": "Correct that parameter of the URL.",
}


def check_names(table: str, layout: Layout) -> None:
    """PostgreSQL would cut a long name short without a word, and two might then be one."""
    *schema, bare = parts = table.split(".", 1)
    for name in (*parts, *layout.by_name):
        if not 0 < len(name.encode()) <= _LONGEST_NAME:
            raise SinkError(
                f"PostgreSQL cannot have the name {name!r} in table {table!r}: a name takes 1 to "
                f"{_LONGEST_NAME} bytes. {RENAME_TABLE if name in parts else RENAME_FIELD}"
            )
    if bare.startswith(RESERVED):
        raise SinkError(f"A table's name cannot start with {RESERVED}, as {table!r} does. {RENAME_TABLE}")
    if schema and schema[0].startswith("pg_"):
        raise SinkError(f"PostgreSQL keeps schemas like that of {table!r} for itself. {RENAME_TABLE}")
    if taken := [name for name in layout.by_name if name in _SYSTEM_COLUMNS]:
        raise SinkError(
            f"Table {table!r} cannot have a column named {' or '.join(taken)}: PostgreSQL gives every table "
            f"a system column of that name. {RENAME_FIELD}"
        )
    if len(layout.key) > _WIDEST_KEY:
        raise SinkError(
            f"The key of table {table!r} has {len(layout.key)} fields, and PostgreSQL can index at most "
            f"{_WIDEST_KEY}. Combine some of them into one field."
        )


def row_refusal(error: psycopg.Error) -> str | None:
    """Why a row cannot be stored, or None if the error is no fault of the rows."""
    if not (error.sqlstate or "").startswith(_BAD_CONTENT):
        return None
    reason = error.diag.message_primary or str(error)
    if error.sqlstate == "54000" and "index row" in reason:
        return f"{reason}. Shorten the key or the indexed value, or use a digest of it"
    if error.sqlstate == "54000" and "row is too big" in reason:
        return f"{reason}. Nest some of its columns in a record, or split the projection"
    return reason


def explained(error: psycopg.Error, table: str, where: str) -> SinkError:
    text = " ".join((error.diag.message_primary or str(error)).split()).rstrip(".")
    detail = " ".join((error.diag.message_detail or "").split())
    if error.diag.source_function == "exec_stmt_raise":  # a trigger's own words may quote a row
        place = (error.diag.context or "a function").partition("\n")[0]
        text, detail = f"{place} gave error {error.sqlstate}, whose message is in the server's log", ""
    problem = f"PostgreSQL could not use table {table!r} in {where}: {text}."
    if (state := error.sqlstate) is None:
        if cure := next((cure for words, cure in _LASTING_WORDS.items() if words in text), None):
            return SinkError(f"{problem} {cure}")
        if not isinstance(error, psycopg.OperationalError):
            return SinkError(f"{problem} {_BY_HAND}")
        state = "53300" if "too many" in text or "connection slots" in text else "08"
    if cure := next((cure for code, cure in _PASSING.items() if state.startswith(code)), None):
        return SinkUnavailable(f"{problem} {cure}")
    if state in ("2BP01", "0A000") and detail:  # it names the view or the table that is in the way
        problem += f" {detail[0].upper()}{detail[1:500].rstrip('.')}."
    return SinkError(f"{problem} {_LASTING.get(state, _BY_HAND)}")
