"""Memory, workspace and ledger for agents that are built on a framework. Each module needs its extra."""
