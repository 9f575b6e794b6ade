"""The process that stored a record, and whether it can still act on it."""

import os
import socket
from typing import Any, Self
from uuid import uuid4

import psutil
from pydantic import BaseModel, Field

running_here: set[str] = set()  # this process outlives its attempts


class Authored(BaseModel):
    attempt: str = Field(pattern="^[0-9a-f]+$")
    host: str
    pid: int
    process_started: float

    @classmethod
    def by_this_process(cls, **fields: Any) -> Self:
        started = psutil.Process().create_time()
        return cls(attempt=uuid4().hex, host=socket.gethostname(), pid=os.getpid(), process_started=started, **fields)

    @property
    def author(self) -> str:
        return f"Process {self.pid} on {self.host}"

    def author_is_alive(self) -> bool | None:
        """None when it is on another machine."""
        if self.host != socket.gethostname():
            return None
        try:
            process = psutil.Process(self.pid)
            if abs(process.create_time() - self.process_started) >= 2 or process.status() == psutil.STATUS_ZOMBIE:
                return False
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return True
        return self.pid != os.getpid() or self.attempt in running_here
