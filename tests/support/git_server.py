"""A repository behind Git's own HTTP backend, with a WebService's record and mishaps."""

import os
import subprocess

from support.web_service import WebService

GIT_ENVIRON = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_TERMINAL_PROMPT": "0",
    **{f"GIT_{who}_NAME": "test" for who in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{who}_EMAIL": "test@example.com" for who in ("AUTHOR", "COMMITTER")},
}


class GitServer(WebService):
    """Serves one bare repository at `remote`. Only pushes count as writes."""

    def __init__(self, folder, roots=None):
        self.repository = folder / "repository.git"
        self.repository.mkdir(parents=True)
        self._environ = {"PATH": os.environ["PATH"], **GIT_ENVIRON}
        self.git("init", "--bare", "--initial-branch=main")
        super().__init__(roots)
        self.remote = f"{self.url}/{self.repository.name}"

    def git(self, *arguments, **options):
        options = {"env": self._environ, "cwd": self.repository, "capture_output": True, "check": True} | options
        return subprocess.run(["git", *arguments], **options).stdout

    def refs(self):
        return dict(line.split()[::-1] for line in self.git("show-ref", check=False).decode().splitlines())

    @property
    def writes(self):
        return [each for each in self.received if each.target.endswith("/git-receive-pack") and each.body != b"0000"]

    def answer(self, call, is_read):
        path, _, query = call.path.partition("?")
        environ = self._environ | {
            f"HTTP_{name.upper().replace('-', '_')}": call.headers[name] for name in call.headers
        }
        environ |= {"GIT_PROJECT_ROOT": str(self.repository.parent), "GIT_HTTP_EXPORT_ALL": "1", "REMOTE_USER": "test"}
        environ |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": call.command}
        environ |= {"CONTENT_TYPE": call.headers.get("Content-Type", "")}
        head, _, body = self.git("http-backend", env=environ, input=call.body, check=False).partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        return int(headers.pop("Status", "200")[:3]), body, headers
