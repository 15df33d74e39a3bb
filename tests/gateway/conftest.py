from support.gateways import plain, stage, web  # noqa: F401
