"""Pi and Codex, each with a scratch HOME, a dummy key and a scripted model. See adapters/real_agents.sh."""

import json
import socket

from deadreckon.gateway.certificates import Authority
from support.model_server import ModelServer


class AgentsModel(ModelServer):
    """The agents send fields and tools that our own agent never does, so only the script decides."""

    context = None

    def speak_tls(self, roots):
        authority = Authority()
        with roots.open("ab") as file:
            file.write(authority.pem)
        self.context, self.url = authority.context_for("localhost"), f"https://localhost:{self.server_port}"

    def finish_request(self, request, client_address):
        with self.context.wrap_socket(request, server_side=True) if self.context else request as connection:
            super().finish_request(connection, client_address)

    def _rejection(self, api, body):
        return None

    def heard(self, request=-1):
        return json.dumps(self.requests[request], ensure_ascii=False)


class RealAgent:
    def __init__(self, rig, model):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these by tests/adapters/real_agents.sh"
        self.rig, self.model, self.home = rig, model, rig.root / "user"
        rig.env |= {"HOME": str(self.home), "PI_OFFLINE": "1", "PI_TELEMETRY": "0", "PI_SKIP_VERSION_CHECK": "1"}
        rig.env["MODEL_KEY"] = "dummy"
        self.set_up()

    def set_up(self):
        self.settings.parent.mkdir(parents=True, exist_ok=True)
        self.settings.write_text(self.settings_text())

    def conversations(self):
        return sorted(self.settings.parent.glob("sessions/**/*.jsonl"))


class Pi(RealAgent):
    api, key = "openai-completions", "dummy"

    @property
    def settings(self):
        return self.home / ".pi/agent/models.json"

    def settings_text(self):
        provider = {"baseUrl": f"{self.model.url}/v1", "api": self.api, "apiKey": self.key}
        return json.dumps({"providers": {"scripted": provider | {"models": [{"id": "m"}]}}})

    def command(self, prompt, *flags):
        return ["pi", "--model", "scripted/m", *flags, "-p", prompt]

    def shell(self, *commands):
        return {"calls": [{"tool": "bash", "args": {"command": each}} for each in commands]}


class Codex(RealAgent):
    @property
    def settings(self):
        return self.home / ".codex/config.toml"

    def settings_text(self):
        return f"""
model = "m"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.scripted]
name = "scripted"
base_url = "{self.model.url}/v1"
env_key = "MODEL_KEY"
"""

    def command(self, prompt, *flags):
        sandbox = [] if "--sandbox" in flags else ["--sandbox", "danger-full-access"]
        return ["codex", "exec", "--skip-git-repo-check", *sandbox, *flags, prompt]

    def shell(self, *commands):
        return {"calls": [{"tool": "exec_command", "args": {"cmd": each, "login": False}} for each in commands]}
