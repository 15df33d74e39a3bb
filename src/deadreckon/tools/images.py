"""Turns the images in a tool's result into ones that every model provider takes. Pillow is imported on first use."""

import io
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple

from deadreckon.schemas import limits

if TYPE_CHECKING:
    from PIL.Image import Image

MediaType = Literal["image/png", "image/jpeg"]

# Not all that Pillow reads: it runs Ghostscript for EPS, and decodes an icon before its size can be checked.
_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "JPEG2000", "PPM", "QOI")
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a.*\0|RIFF...\0WEBP", re.DOTALL)
_RAW_PIXMAP = re.compile(rb"P[56]\s+(#.*\s+)?\d+ \d+\s255\n")
_HEAD_BYTES = 4096
# A decoded image can take hundreds of megabytes, and reads run in parallel.
_one_at_a_time = threading.Lock()


class Prepared(NamedTuple):
    caption: str
    """One line for the receipt. A model that takes no images gets only this."""
    media_type: MediaType = "image/png"
    data: bytes | None = None
    """None if the image is left out."""


def is_image(file: BinaryIO) -> bool:
    """Whether the file is meant as an image, whole or not. Text may begin like one, but holds no NUL."""
    head = file.read(_HEAD_BYTES)
    if _SIGNATURE.match(head):
        return True
    if b"\0" not in head and not _RAW_PIXMAP.match(head):
        return False
    import PIL.Image

    try:
        PIL.Image.open(file, formats=_FORMATS)
    except Exception as error:
        return isinstance(error, PIL.Image.DecompressionBombError)
    return True


def not_shown(why: str) -> str:
    return f"[image, not shown: {why}]"


def prepare(images: Sequence[bytes]) -> list[Prepared]:
    """One answer for each image. This blocks, and never raises."""
    surplus = Prepared(not_shown(f"a result may have {limits.IMAGES_PER_RESULT} images"))
    with _one_at_a_time:
        return [_prepare(data) if i < limits.IMAGES_PER_RESULT else surplus for i, data in enumerate(images)]


def _prepare(data: bytes) -> Prepared:
    import PIL.Image

    if len(data) > limits.IMAGE_SOURCE_BYTES:
        return Prepared(not_shown(f"it is past the limit of {limits.IMAGE_SOURCE_BYTES} bytes. Make a smaller copy"))
    try:
        with PIL.Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height <= limits.IMAGE_SOURCE_PIXELS:
                return _converted(image)
    except PIL.Image.DecompressionBombError:
        pass
    except Exception:  # decoders raise all kinds
        return Prepared(not_shown(f"its {len(data)} bytes are damaged, or none of {', '.join(_FORMATS)}"))
    return Prepared(not_shown(f"it is past the limit of {limits.IMAGE_SOURCE_PIXELS} pixels. Make a smaller copy"))


def _converted(source: "Image") -> Prepared:
    """Always encoded anew: a provider may refuse what Pillow forgives, and metadata would get past the secret mask."""
    from PIL import ImageOps

    is_photo = source.format in ("JPEG", "MPO")
    frames = ", the first of several frames" if getattr(source, "is_animated", False) and not is_photo else ""
    ImageOps.exif_transpose(source, in_place=True)
    image = _in_eight_bits(source)
    image.thumbnail((limits.IMAGE_SIDE_PIXELS, limits.IMAGE_SIDE_PIXELS))
    image.info.clear()
    media_type, data = _encoded(image, is_photo)
    scaled = f", scaled down from {source.width}x{source.height}" if image.size != source.size else ""
    return Prepared(f"[{media_type}, {image.width}x{image.height}{scaled}{frames}]", media_type, data)


def _in_eight_bits(image: "Image") -> "Image":
    if image.mode.startswith(("I", "F")):  # `convert` would clip deeper greys to white
        image = image.convert("F")
        brightest = image.getextrema()[1]
        scale = 255 / brightest if isinstance(brightest, float) and brightest > 0 else 1
        return image.point(lambda value: value * scale).convert("L")
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _encoded(image: "Image", is_photo: bool) -> tuple[MediaType, bytes]:
    import PIL.Image

    def saved(image: "Image", kind: str, **options: int) -> bytes:
        image.save(buffer := io.BytesIO(), kind, **options)
        return buffer.getvalue()

    if not is_photo and len(data := saved(image, "PNG")) <= limits.IMAGE_BYTES:
        return "image/png", data
    opaque = PIL.Image.new("RGB", image.size, "white")
    opaque.paste(image, mask=image if image.mode == "RGBA" else None)
    tries = (saved(opaque, "JPEG", quality=quality) for quality in (90, 70, 40, 10))
    return "image/jpeg", next(data for data in tries if len(data) <= limits.IMAGE_BYTES)
