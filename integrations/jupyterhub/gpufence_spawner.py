"""A JupyterHub spawner that starts each user's server inside `gpufence run`."""

import asyncio
import subprocess
from typing import Any

from jupyterhub.spawner import LocalProcessSpawner
from tornado.web import HTTPError
from traitlets import Integer, List, Unicode

GRANTED = "granted"
# This runs once the fence is up. The server's log goes on to the hub's output, which closes the pipe
# that carries gpufence's own messages.
ANNOUNCE = ["/bin/sh", "-c", f'echo {GRANTED} >&2; exec "$@" 2>&1', "sh"]


class Refused(HTTPError):
    """The hub shows the user this message. For an error of another class, it may show only that there was one."""

    def __init__(self, message: str) -> None:
        super().__init__(409, "%s", message)
        self.jupyterhub_message = message


class GpufenceSpawner(LocalProcessSpawner):
    cmd: list[str]
    max_gpus = Integer(1, help="The most GPUs that a user may pick.").tag(config=True)
    run_flags = List(Unicode(), help='More flags for `gpufence run`, such as ["--time", "8h"].').tag(config=True)

    def _options_form_default(self) -> str:
        choices = "".join(f"<option>{count}</option>" for count in range(self.max_gpus + 1))
        return f'<label for="gpus">GPUs</label><select id="gpus" name="gpus" class="form-control">{choices}</select>'

    def options_from_form(self, form: dict[str, list[str]]) -> dict[str, str]:
        return {"gpus": form.get("gpus", ["0"])[0]}

    async def start(self) -> Any:
        # Options that come through the hub's API have not passed the form.
        gpus = str(self.user_options.get("gpus", 0))
        if gpus not in map(str, range(self.max_gpus + 1)):
            raise Refused(f"Choose from 0 to {self.max_gpus} GPUs.")
        run = ["gpufence", "run", "--no-wait", "--gpus", gpus, "--name", "jupyter", *self.run_flags, "--"]

        command = self.cmd
        self.cmd = [*run, *ANNOUNCE, *command]
        self.popen_kwargs: dict[str, Any] = {**self.popen_kwargs, "stderr": subprocess.PIPE}
        try:
            address = await super().start()
        finally:
            self.cmd = command

        with self.proc.stderr as pipe:
            lines = (await asyncio.to_thread(pipe.read)).decode(errors="replace").splitlines()
        if GRANTED not in lines:
            # A hint is about flags, which the hub's user cannot give.
            causes = [line.removeprefix("error: ") for line in lines if not line.startswith("hint: ")]
            raise Refused("Your server was not started: " + "; ".join(causes))
        return address
