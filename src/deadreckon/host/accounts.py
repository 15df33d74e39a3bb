"""The accounts that a command could act as. It goes by names and by what exists, and opens no file."""

import glob
import os
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from deadreckon.projections.views.inventory import Account

# Variables in capitals; the rest are paths in the user's home.
_SIGNS = {
    "aws": "AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_SESSION_TOKEN AWS_PROFILE AWS_SHARED_CREDENTIALS_FILE "
    "AWS_WEB_IDENTITY_TOKEN_FILE AWS_CONTAINER_CREDENTIALS_* .aws/credentials .aws/sso/cache/*.json",
    "gcloud": "GOOGLE_APPLICATION_CREDENTIALS .config/gcloud/credentials.db "
    ".config/gcloud/application_default_credentials.json",
    "azure": "AZURE_CLIENT_SECRET AZURE_FEDERATED_TOKEN_FILE .azure/msal_token_cache.*",
    "kubernetes": "KUBECONFIG KUBERNETES_SERVICE_HOST .kube/config",
    "docker": "DOCKER_AUTH_CONFIG .docker/config.json",
    "github": "GITHUB_TOKEN GH_TOKEN GH_ENTERPRISE_TOKEN .config/gh/hosts.yml",
    "gitlab": "GITLAB_TOKEN CI_JOB_TOKEN .config/glab-cli/config.yml",
    "git": ".git-credentials .config/git/credentials",
    "ssh": "SSH_AUTH_SOCK .ssh/id_*",
    "netrc": ".netrc",
    "npm": "NPM_TOKEN NODE_AUTH_TOKEN .npmrc",
    "pypi": "TWINE_PASSWORD UV_PUBLISH_TOKEN .pypirc",
    "cargo": "CARGO_REGISTRY_TOKEN .cargo/credentials.toml",
    "huggingface": "HF_TOKEN .cache/huggingface/token",
    "terraform": "TF_TOKEN_* .terraform.d/credentials.tfrc.json",
    "vault": "VAULT_TOKEN .vault-token",
    "postgresql": "PGPASSWORD PGPASSFILE .pgpass",
    "mysql": "MYSQL_PWD .my.cnf",
    "browser": ".config/google-chrome/*/Cookies .config/chromium/*/Cookies .mozilla/firefox/*/cookies.sqlite",
}
_OTHER_VARIABLES = ("*TOKEN", "*_KEY", "*APIKEY", "*SECRET", "*PASSWORD", "*PASSWD", "*CREDENTIALS", "*DATABASE_URL")


def signed_in(variables: Iterable[str], home: Path, can_read: Callable[[Path], bool]) -> list[Account]:
    """A variable that only looks like a credential is an account by itself."""
    left, accounts = sorted(variables), []
    for name, patterns in _SIGNS.items():
        signs = [each for each in left if any(fnmatchcase(each, pattern) for pattern in patterns.split())]
        left = [each for each in left if each not in signs]
        found = (sorted(glob.glob(pattern, root_dir=home)) for pattern in patterns.split() if pattern[0] == ".")
        files = [home / file for matches in found for file in matches if os.access(home / file, os.R_OK)]
        signs += [f"~/{path.relative_to(home)}" for path in files if path.suffix != ".pub" and can_read(path)]
        accounts += [Account(name, signs)] if signs else []
    others = (each for each in left if any(fnmatchcase(each.upper(), pattern) for pattern in _OTHER_VARIABLES))
    return [*accounts, *(Account(each, [each]) for each in others)]
