"""Ready-made tools with true contracts. Each function here makes one; see docs/reference/toolbox.md."""

from deadreckon.toolbox.git import git_push
from deadreckon.toolbox.github import github_comment, github_issue
from deadreckon.toolbox.http import http_get, http_send
from deadreckon.toolbox.mail import send_mail
from deadreckon.toolbox.s3 import s3_put
from deadreckon.toolbox.shared_file import write_shared_file
from deadreckon.toolbox.sql import sql_write

__all__ = [
    "git_push",
    "github_comment",
    "github_issue",
    "http_get",
    "http_send",
    "s3_put",
    "send_mail",
    "sql_write",
    "write_shared_file",
]
