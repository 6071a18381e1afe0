"""On-disk storage of the results of billed calls. A call is stored as hashes of its inputs, never as their text."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from st_hardneg.corpus.keys import compute_digest

CallKey = tuple[int, ...]  # one hash per key column


class StoreFormat(NamedTuple):
    """The names in a SQLite file that holds one type of result."""

    file_name: str
    set_table: str  # one row per result set
    result_table: str
    set_column: str
    key_columns: tuple[str, ...]
    value_column: str  # with its SQL type

    @property
    def schema(self) -> str:
        columns = self.set_column, *self.key_columns
        return f"""
            CREATE TABLE IF NOT EXISTS {self.set_table} (id INTEGER PRIMARY KEY, code TEXT, settings TEXT);
            CREATE TABLE IF NOT EXISTS {self.result_table} (
                {" INTEGER, ".join(columns)} INTEGER, {self.value_column}, PRIMARY KEY ({", ".join(columns)})
            ) WITHOUT ROWID;
        """


class ResultSet(NamedTuple):
    """The stored results of one function."""

    id: int
    code: str  # a digest of the key under which they were stored
    metadata: dict[str, str]
    size: int

    @property
    def alias(self) -> str:
        """Return a key that selects this set, also if its original key is unknown."""
        return f"stored:{compute_digest(self.code, sorted(self.metadata.items()))}"


class ResultStore:
    """The result set that `key` selects in `directory`. Each result is committed at once, so a crash loses none."""

    def __init__(self, directory: Path, store_format: StoreFormat, key: object, metadata: dict[str, str]) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path, self._format = directory / store_format.file_name, store_format
        self._code, self._metadata = compute_digest(key), metadata
        with self._convert_errors():
            self._database = sqlite3.connect(self.path, timeout=60, autocommit=True, check_same_thread=False)
            self._database.executescript("PRAGMA synchronous = OFF;" + store_format.schema)
        # Concurrent jobs may each have created a set for one key.
        self._set_ids = [item.id for item in self.list_sets() if item.code == self._code or item.alias == key]

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            raise OSError(f"Cannot read or write {self.path}: {error}. Move it, or choose another cache_dir.") from None

    def list_sets(self) -> list[ResultSet]:
        """Return every result set in the file, oldest first."""
        _, set_table, result_table, set_column, *_ = self._format
        size = f"SELECT COUNT(*) FROM {result_table} WHERE {set_column} = {set_table}.id"
        with self._convert_errors():
            rows = self._database.execute(f"SELECT id, code, settings, ({size}) FROM {set_table} ORDER BY id")
            return [ResultSet(id_, code, json.loads(settings), count) for id_, code, settings, count in rows]

    def load_results(self) -> dict[CallKey, Any]:
        query = f"SELECT * FROM {self._format.result_table} WHERE {self._format.set_column} = ?"
        with self._convert_errors():
            return {row[1:-1]: row[-1] for id_ in self._set_ids for row in self._database.execute(query, [id_])}

    def add_result(self, key: CallKey, value: Any) -> None:
        execute = self._database.execute
        with self._convert_errors():
            if not self._set_ids:
                statement = f"INSERT INTO {self._format.set_table} VALUES (NULL, ?, ?) RETURNING id"
                self._set_ids = [id_ for (id_,) in execute(statement, [self._code, json.dumps(self._metadata)])]
            row = self._set_ids[0], *key, value
            execute(f"INSERT OR IGNORE INTO {self._format.result_table} VALUES ({', '.join('?' * len(row))})", row)
