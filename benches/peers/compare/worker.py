"""A process for one library, so that its abort, CUDA fault or hang costs only one workload."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

T = TypeVar("T")

# Workers fork from a server that has imported PyTorch once and has never touched the card.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch"])


class WorkerError(Exception):
    """A task failed; its worker starts afresh for the next one."""


def attempt(task: Callable[..., T], *args: object) -> T:
    """Runs in the worker. An error goes back as text, since not every one can be pickled."""
    try:
        return task(*args)
    except Exception as error:  # whatever a library raises is that library's result
        raise WorkerError(f"{type(error).__name__}: {error}") from None


class Worker:
    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.running: tuple[ProcessPoolExecutor, Future[int]] | None = None

    def start(self, task: Callable[..., T], *args: object) -> Future[T]:
        if self.running is None:
            pool = ProcessPoolExecutor(1, CONTEXT)
            self.running = pool, pool.submit(os.getpid)
        return self.running[0].submit(attempt, task, *args)

    def finish(self, future: Future[T]) -> T:
        try:
            return future.result(self.timeout)
        except BrokenProcessPool as error:
            self.running = None
            raise WorkerError("its process died") from error
        except WorkerError:
            self.stop()
            raise
        except Exception as error:  # such as a timeout
            self.stop()
            raise WorkerError(f"{type(error).__name__}: {error}") from error

    def run(self, task: Callable[..., T], *args: object) -> T:
        return self.finish(self.start(task, *args))

    def stop(self) -> None:
        if self.running is not None:
            pool, pid = self.running
            os.kill(pid.result(), signal.SIGKILL)
            pool.shutdown()
            self.running = None
