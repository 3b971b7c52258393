"""Starts `persist view`, and sends HTTP requests to it."""

import http.client
import json
import re
import subprocess
from typing import NamedTuple

from tests.support.services import wait_until

RESULT_TIMEOUT_SECONDS = 90  # allows for a cold compile cache


class ViewProcess(NamedTuple):
    process: subprocess.Popen
    url: str
    port: int
    token: str

    def send_get_request(self, path, **headers):
        """Returns the status and the body."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request("GET", path, headers=headers)
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def get_state(self, query=""):
        return json.loads(self.send_get_request(f"/state?token={self.token}&{query}")[1])

    def wait_for_stream(self, condition, query=""):
        """Returns the displayed stream, once `condition` holds for it."""

        def get_matching_stream():
            stream = self.get_state(query)["stream"]
            return stream if stream and condition(stream) else None

        return wait_until(get_matching_stream, RESULT_TIMEOUT_SECONDS)


def start_view(start_command, *arguments):
    process = start_command("view", *arguments)
    ready_line = process.stdout.readline()
    match = re.fullmatch(r"ready at (http://127\.0\.0\.1:(\d+)/\?token=(\w{32}))\n", ready_line)
    assert match, ready_line or process.stderr.read()
    return ViewProcess(process, match[1], int(match[2]), match[3])
