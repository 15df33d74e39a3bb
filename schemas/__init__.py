"""The wire: events, commands, tool contracts and subjects."""
