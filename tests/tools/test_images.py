"""Images in tools' results, from the tool to the log and the store."""

import io
import random
import struct
import subprocess
import sys
import zlib
from base64 import b64encode

import PIL.Image
import pytest
from mcp import types

from deadreckon.errors import StoreError
from deadreckon.mcp.contracts import make_tool
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.mcp import McpServer
from deadreckon.storage.repository import Repository
from deadreckon.tools import images
from support.bench import simulated
from support.scripts import DONE, use, write


def picture(kind="PNG", size=(80, 60), mode="RGB", colour="red", **options):
    PIL.Image.new(mode, size, colour).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def claiming(side):
    """A PNG whose header gives this size."""
    data, header = picture(), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def prepared(data):
    assert images.is_image(io.BytesIO(data))
    [one] = images.prepare([data])
    return one.caption, one.data and PIL.Image.open(io.BytesIO(one.data))


def confirmed(bench):
    return [event.body for event in bench.events() if isinstance(event.body, ev.OperationConfirmed)]


async def stored(bench, image):
    return await bench.user.context.with_repository("t", "read", lambda repository: repository.get_blob(image.blob.id))


def screenshot(*blocks, verbatim=False, **result):
    async def call_tool(*_):
        return types.CallToolResult.model_validate({"content": blocks, **result})

    described = types.Tool(name="shot", input_schema={"type": "object"})
    return make_tool("s", McpServer(command="unused"), described, call_tool, verbatim=verbatim)


def block(data):
    return {"type": "image", "mimeType": "image/png", "data": b64encode(data).decode()}


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "AVIF", "BMP", "TIFF", "JPEG2000", "PPM", "QOI"])
def test_each_format_becomes_one_that_providers_take(kind):
    caption, image = prepared(picture(kind))
    expected = "JPEG" if kind == "JPEG" else "PNG"
    assert (caption, image.format) == (f"[image/{expected.lower()}, 80x60]", expected)
    assert image.getpixel((5, 5)) == pytest.approx((255, 0, 0), abs=4)


def test_orientation_is_applied_and_metadata_is_dropped():
    exif = PIL.Image.Exif()
    exif.update({0x0112: 6, 0x010E: "private"})
    [one] = images.prepare([picture("JPEG", (4000, 2000), exif=exif, comment="private") + b"private"])
    assert (one.caption, b"private" in one.data) == ("[image/jpeg, 784x1568, scaled down from 2000x4000]", False)


def test_frames_depths_and_shapes():
    caption, image = prepared(picture("GIF", save_all=True, append_images=[PIL.Image.new("RGB", (80, 60), "blue")]))
    assert (caption, image.getpixel((0, 0))) == ("[image/png, 80x60, the first of several frames]", (255, 0, 0))
    assert prepared(picture(mode="RGBA", colour=(1, 2, 3, 4)))[1].getpixel((0, 0)) == (1, 2, 3, 4)
    assert prepared(picture("JPEG", mode="CMYK"))[1].mode == "RGB"
    assert prepared(picture(size=(9000, 1)))[1].size == (1568, 1)
    PIL.Image.frombytes("I;16", (3, 1), struct.pack("<3H", 0, 13_107, 65_535)).save(deep := io.BytesIO(), "PNG")
    assert list(prepared(deep.getvalue())[1].tobytes()) == pytest.approx([0, 51, 255], abs=1)


def test_noise_fits_the_limit():
    noise = PIL.Image.frombytes("RGB", (1568, 1568), random.Random(0).randbytes(3 * 1568**2))
    noise.save(buffer := io.BytesIO(), "BMP")
    [one] = images.prepare([buffer.getvalue()])
    assert (one.caption, len(one.data) <= limits.IMAGE_BYTES) == ("[image/jpeg, 1568x1568]", True)


@simulated
async def test_read_file_gives_an_image_a_reason_or_text(bench):
    texts = [b"BMW and Audi\n" * 9, b"P1 2 2\n0 1 1 0\n", b"GIF89a is a format", b"BM caf\xe9 " * 9, b"<svg/>", b""]
    bad = {
        picture()[:-40]: "damaged",
        picture()[:10]: "damaged",
        picture("JPEG")[:-20]: "damaged",
        claiming(9000): "limit of 64000000 pixels",
        claiming(100_000): "limit of 64000000 pixels",
        picture() + bytes(limits.IMAGE_SOURCE_BYTES): f"limit of {limits.IMAGE_SOURCE_BYTES} bytes",
    }
    files = [picture(), *texts, *bad]
    for name, data in enumerate(files):
        (bench.workspace / str(name)).write_bytes(data)
    reads = [use("read_file", path=str(name)) for name in range(len(files))]
    assert await bench.run([*reads, write("a", "1"), write("a", "2"), DONE], workspace=True) == "completed"

    first, *rest = confirmed(bench)[: len(files)]
    assert not any(each.images for each in rest)
    receipts = [each.receipt.value for each in rest]
    assert receipts[: len(texts)] == [text.decode(errors="backslashreplace") for text in texts]
    for receipt, reason in zip(receipts[len(texts) :], bad.values(), strict=True):
        assert receipt.startswith("[image, not shown: ") and reason in receipt
    [image] = first.images
    assert (first.receipt.value, image.media_type, image.blob.kind) == ("[image/png, 80x60]", "image/png", "bytes")
    orphan = await bench.user.context.with_repository("t", "values", lambda repository: repository.put_blob(b"x"))
    bench.worker.kill()
    await bench.until(lambda task: task.leases.current is None)  # only then are blobs removed
    await bench.gc()
    assert not any(orphan in name for name in bench.world.store.objects)
    data = await stored(bench, image)
    assert (len(data), PIL.Image.open(io.BytesIO(data)).getpixel((0, 0))) == (image.blob.size, (255, 0, 0))
    assert not any(data in sealed for sealed in bench.world.store.objects.values())


@simulated
async def test_a_servers_images_are_bounded_and_captioned_in_their_places(bench):
    resource = {"uri": "file:///a.bmp", "mimeType": "image/bmp", "blob": b64encode(picture("BMP")).decode()}
    blocks = [block(b"") | {"data": "é"}, {"type": "text", "text": "Tabs:"}, {"type": "resource", "resource": resource}]
    tool = screenshot(*blocks, *(block(picture(size=(n, 1))) for n in range(1, 8)), structuredContent={"id": 7})
    assert await bench.run([use("s_shot"), DONE], tool) == "completed"

    [event] = confirmed(bench)
    damaged, *lines = event.receipt.value["_text"].splitlines()
    assert (event.receipt.value["id"], "damaged" in damaged) == (7, True)
    assert bench.task.ledger.operations["op-1"].receipt == event.receipt
    assert lines == [
        *("Tabs:", "[file:///a.bmp]", "[image/png, 80x60]"),
        *(f"[image/png, {n}x1]" for n in range(1, 7)),
        "[image, not shown: a result may have 8 images]",
    ]
    widths = [PIL.Image.open(io.BytesIO(await stored(bench, image))).width for image in event.images]
    assert widths == [80, 1, 2, 3, 4, 5, 6]


@simulated
async def test_a_verbatim_result_stays_as_it_is(bench):
    await bench.run([use("s_shot"), DONE], screenshot(block(picture()), verbatim=True))
    [event] = confirmed(bench)
    assert (event.receipt.value["content"], event.images) == ([block(picture())], ())


@simulated
async def test_a_receipt_outlives_a_worker_that_dies_over_its_image(bench, monkeypatch):
    await bench.submit([use("s_shot"), DONE], screenshot({"type": "text", "text": "Sent."}, block(picture())))
    monkeypatch.setattr(images, "prepare", lambda _: bench.worker.kill() or [images.Prepared("")])
    await bench.start_worker()
    await bench.death()

    assert (await bench.restart(), bench.ledger) == ("completed", [("s_shot", "confirmed", 1)])
    assert bench.task.ledger.operations["op-1"].receipt.value == "Sent.\n[image, not shown: it was not stored]"


@simulated
async def test_an_image_waits_for_the_store(bench, monkeypatch):
    def fail(*_):
        raise StoreError("the disk is full")

    await bench.submit([use("s_shot"), DONE], screenshot(block(picture())))
    monkeypatch.setattr(Repository, "put_blob", fail)
    await bench.start_worker()
    await bench.until(lambda task: task.leases.stall is not None)
    monkeypatch.undo()
    await bench.until(lambda task: task.ledger.operations["op-1"].state == "confirmed")

    [event] = confirmed(bench)
    assert (len(event.images), bench.ledger) == (1, [("s_shot", "confirmed", 1)])


def test_a_worker_starts_without_pillow():
    program = "import sys, deadreckon.services.executor.service; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
