"""The deadline of the evaluation that runs in the current thread."""

import contextvars

# In seconds of `time.monotonic`. It is set where a timeout abandons the thread and cannot kill it,
# so that the evaluation can stop its own child processes.
evaluation_deadline: contextvars.ContextVar[float | None] = contextvars.ContextVar(
    "evaluation_deadline", default=None
)
