"""A home that exists for one demo or rehearsal."""

import time

from deadreckon.host.background import FINGERPRINT_FILE
from deadreckon.host.home import Home

_EXIT_SECONDS = 60.0


def let_services_exit(home: Home) -> None:
    (home.run / FINGERPRINT_FILE).unlink(missing_ok=True)  # they exit when it is gone
    deadline = time.monotonic() + _EXIT_SECONDS
    while home.lock("nats").is_held() and time.monotonic() < deadline:
        time.sleep(0.02)
