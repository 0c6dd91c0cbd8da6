"""Every reply that was paid for, and every batch that is still owed, in a JSON Lines file."""

import json
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from unmix.chat.service import Reply
from unmix.core.store import FORMAT


class Log:
    """Records are only ever appended, so a kill can spoil at most the one being written.

    `batches` holds those not yet collected, by the time of their submission.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.replies: dict[str, tuple[Reply, int]] = {}
        self.batches: dict[float, dict[str, Any]] = {}
        if path.exists():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError):
                        self._take(json.loads(line))

    def reply(self, key: str, most_tokens: int) -> Reply | None:
        """A reply that was cut off does not count if it may now be longer."""
        reply, limit = self.replies.get(key, (None, 0))
        return None if reply and reply.stop == "cut off" and limit < most_tokens else reply

    def add(self, **record: Any) -> None:
        with self._lock:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps({"format": FORMAT, **record}))
            self._take(record)

    def _take(self, record: dict[str, Any]) -> None:
        if "reply" in record:
            self.replies[record["key"]] = Reply(**record["reply"]), record["most_tokens"]
        elif record.get("collected"):
            del self.batches[record["submitted"]]
        else:
            self.batches.setdefault(record["submitted"], {}).update(record)
