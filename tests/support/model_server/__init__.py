"""Plays a script over Chat Completions, Responses and Messages, and refuses what their makers refuse.

A reply is a dict, and `{}` is an empty one. Its keys:

text, thinking, refusal  Words, in each API's own form.
calls    Each has "tool", "args" (a string goes out as it is) and perhaps "extra", more fields for the call.
cut      True if the output limit was hit.
finish   The finish or stop reason. On Responses: why it is incomplete, "failed:CODE" or "cancelled".
usage    Any of input (with cached and cache_write), output, cached, cache_write and reasoning. None sends no usage.
deltas   Chat: raw deltas that come first.
chunks   Chat: raw deltas in place of those of the calls.
blocks   Messages: pairs of a raw block and its deltas, which come first.
phase    Responses: the phase of the message.
"""

from support.model_server.parts import conversation
from support.model_server.server import ModelServer

__all__ = ["ModelServer", "conversation"]
