"""Rules that the three APIs share."""

import base64
import io
import re

from PIL import Image

from support.model_server import parts

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")


class Rejected(Exception):
    def __init__(self, message, code=None, status=400):
        super().__init__(message)
        self.fault = {"status": status, "message": message, "code": code}


def require(condition, message, code=None, status=400):
    if not condition:
        raise Rejected(message, code, status)


def check_pairs(conversation, unanswered, unasked):
    """Results come straight after the reply that made the calls, in their order. The messages take the id."""
    waiting, is_answering = [], False
    for part in conversation:
        if (answered := parts.result_id(part)) is not None:
            require(answered in waiting, unasked.format(answered))
            require(answered == waiting[0], unanswered.format(waiting[0]))
            del waiting[0]
            is_answering = bool(waiting)
        elif waiting and (is_answering or part["role"] != "assistant"):
            break
        elif (called := parts.call_id(part)) is not None:
            require(called not in waiting, f"Call ids must be unique, but {called} is there twice.")
            waiting.append(called)
    if waiting:
        raise Rejected(unanswered.format(waiting[0]))


def check_texts(conversation):
    listed = [part for part in conversation if not isinstance(part.get("content", part.get("output")), str)]
    for block in parts.every_block(listed):
        require(block["type"] not in parts.TEXTS or block["text"], "text content blocks must be non-empty")


def check_tool_names(names, longest):
    pattern = f"[a-zA-Z0-9_-]{{1,{longest}}}"
    for name in names:
        require(re.fullmatch(pattern, name), f"Invalid tool name {name!r}: it should match pattern '^{pattern}$'")
    require(len(set(names)) == len(names), "tools: Tool names must be unique.")


def check_images(body, most_base64, longest_side=None):
    for media_type, data in parts.encoded_images(body):
        require(media_type in _IMAGE_TYPES, f"Unsupported image type. It should be one of {_IMAGE_TYPES}.")
        require(len(data) <= most_base64, f"image exceeds the maximum: {len(data)} bytes > {most_base64} bytes")
        try:
            image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
            image.load()
        except (ValueError, OSError):
            raise Rejected("Could not process image: it is not valid base64 of an image.", "invalid_base64") from None
        require(image.get_format_mimetype() == media_type, f"Image does not match the provided media type {media_type}")
        require(
            not longest_side or max(image.size) <= longest_side,
            f"At least one of the image dimensions exceed max allowed size: {longest_side} pixels",
        )
