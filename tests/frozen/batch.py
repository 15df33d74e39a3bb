"""Runs commands one after another, each in a fork of one process that has done the imports.

`batch.py JSON`, a list of lists of arguments. The output of the nth is left in the file `n.out`.
"""

import gc
import json
import os
import sys

from deadreckon.cli.main import main
from deadreckon.client import audit, files, tasks  # noqa: F401

gc.freeze()  # else each fork walks all that was imported as it exits
for number, arguments in enumerate(json.loads(sys.argv[1])):
    if (child := os.fork()) == 0:
        os.dup2(os.open(f"{number}.out", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
        sys.argv[1:] = arguments
        main()
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        sys.exit(f"{arguments} ended with the status {status}")
