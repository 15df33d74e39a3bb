"""The CI agent's one tool."""

import json
import os
from urllib.error import URLError
from urllib.request import Request, urlopen

from deadreckon import Call, Rejected, tool


@tool(effect="external", key_ttl=86_400, timeout=20)
def verify(call: Call, commit: str, node: int) -> dict[str, object]:
    """Start a verification of a commit on a version of Node."""
    body = json.dumps({"commit": commit, "node": node}).encode()
    # The key names this intent. One made from the arguments would also swallow a second run that is wanted.
    request = Request(os.environ["CI_URL"], body, {"Idempotency-Key": call.key})
    try:
        with urlopen(request, timeout=10) as response:
            return json.load(response)
    except URLError as error:
        if isinstance(error.reason, ConnectionRefusedError):
            raise Rejected("the CI service is down", retry_after=1) from error
        raise
