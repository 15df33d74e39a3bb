"""The file tools change what the model meant, and nothing else about a file."""

import os

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from deadreckon import Rejected
from deadreckon.services.executor.builtin.files import FileTools
from deadreckon.services.executor.builtin.text_edits import edited, rewritten
from deadreckon.storage.jsonable import as_text
from support.bench import simulated
from support.scripts import DONE, use

BOM = b"\xef\xbb\xbf"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in" / "f"


@pytest.fixture
def tools(file):
    return {tool.name: tool for tool in FileTools(file.parent, frozenset({b"home"})).tools()}


@pytest.mark.parametrize("written", ["\n", "\r\n"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_adding_or_deleting_a_line_leaves_one_line_ending(tools, file, ending, written):
    for old, new, expected in [
        ("b", "b|x", "a|b|x|c"),
        ("c", "c|x", "a|b|c|x"),
        ("|b", "", "a|c"),
        ("b|", "", "a|c"),
        ("|b|", "|x|b|", "a|x|b|c"),
        ("|b", "|x|b", "a|x|b|c"),
        ("a|b|c", "a|c|", "a|c|"),
    ]:
        file.write_bytes(ending.join("abc").encode())
        tools["edit_file"]("f", old.replace("|", written), new.replace("|", written))
        assert file.read_bytes() == expected.replace("|", ending).encode(), (old, new)


@pytest.mark.parametrize(
    ("data", "old", "new", "expected"),
    [
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "A\nb\nx\nc\n", b"A\r\nb\nx\nc\r\nd\n"),
        (b"a\r\nb\nc\r\n", "b", "b\nx", b"a\r\nb\nx\nc\r\n"),
        (b"a\r\nb\r\n", "a\r", "x\r\ny\r", b"x\r\ny\r\nb\r\n"),
        (b"a\r\nb\r\n", "a\r", "x", b"x\r\nb\r\n"),
        (b"a\r\nb\r\n", "a", "x\r", b"x\r\nb\r\n"),
        (b"1%\r2%\nb\n", "1%\r2%", "1%\r3%\nx", b"1%\r3%\nx\nb\n"),
        (b"one", "one", "one\r\ntwo", b"one\r\ntwo"),
        (BOM + b"a\n", "\ufeffa", "é", BOM + "é\n".encode()),
        (BOM + b"a\n", "a", "\ufeffb", BOM + b"b\n"),
        (b"caf\xe9 = 1\r\n", "caf\\xe9 = 1", "caf\\xe9 = 2\nx", b"caf\xe9 = 2\r\nx\r\n"),
        (b"\xa9 s = '\\xe9'", "s = '\\xe9'", "t = '\\xe9'", b"\xa9 t = '\\xe9'"),
        (b"s = ''", "''", "'\\xe9'", b"s = '\\xe9'"),
    ],
)
def test_an_edit_keeps_the_files_form(tools, file, data, old, new, expected):
    file.write_bytes(data)
    tools["edit_file"]("f", old, new)
    assert file.read_bytes() == expected


@pytest.mark.parametrize(
    ("data", "arguments", "reason"),
    [
        (b"caf\xe9 x", ("x", "é"), "not UTF-8.*iconv"),
        (b"caf\xe9 x", ("x", "'\\xff'"), "not UTF-8.*iconv"),
        (b"caf\xe9 x", ("café y",), "not UTF-8.*edit_file"),
        (b"caf\xe9 x", ("caf\\xe9 y",), "not UTF-8.*edit_file"),
        (b"caf\xe9 caf\\xe9", ("caf\\xe9", "tea"), "2 places"),
        ("x = 1".encode("utf-16"), ("1", "22"), "UTF-16.*shell"),
        ("x = 1".encode("utf-16-le"), ("x = 2",), "UTF-16.*shell"),
        ("中文".encode("utf-16"), ("N", "xy"), "UTF-16.*shell"),
        (b"\x7fELF\0\0name", ("name", "longer"), "binary"),
        (b"aaa", ("aa", "b"), "2 places"),
        (b"}\r\n}\r\n}\n", ("}\n}", "}"), "2 places"),
        (b"a" * 1000, ("a", "b"), "100 or more places"),
        (b"a\r\n", ("a\r\n", "a\n"), "changes nothing.*shell"),
    ],
)
def test_what_would_do_damage_is_refused(tools, file, data, arguments, reason):
    file.write_bytes(data)
    with pytest.raises(Rejected, match=reason):
        tools["edit_file" if len(arguments) == 2 else "write_file"]("f", *arguments)
    assert (file.read_bytes(), os.listdir(file.parent)) == (data, ["f"])


@pytest.mark.parametrize(
    ("data", "content", "expected"),
    [
        (BOM + b"a\r\nb\r\n", "a\nx\r\nb\n", BOM + b"a\r\nx\r\nb\r\n"),
        (BOM + b"a\n", "\ufeffb\n", BOM + b"b\n"),
        (b"a\rb\r", "a\nx\n", b"a\rx\r"),
        (b"a\nb\r\nc\nd\r\n", "A\nb\nc\nD\n", b"A\nb\r\nc\nD\n"),
        (b"a\n", "a\r\n", b"a\r\n"),
        (b"caf\xe9\n", "tea\n", b"tea\n"),
        (BOM + b"a\r\n", "", b""),
    ],
)
def test_writing_over_a_file_keeps_its_form_and_says_so(tools, file, data, content, expected):
    file.write_bytes(data)
    receipt = tools["write_file"]("f", content)
    assert (file.read_bytes(), "It keeps" in receipt) == (expected, expected != content.encode())


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.data())
def test_any_edit_changes_only_its_own_lines(data):
    def some(values, **sizes):
        return data.draw(st.lists(st.sampled_from(values), **sizes))

    endings = data.draw(st.sampled_from([[b"\n"], [b"\r\n"], [b"\r"], [b"\n", b"\r\n"]]))
    mark, word = data.draw(st.sampled_from([(b"", b"caf\xe9"), (b"", "café".encode()), (BOM, "café".encode())]))
    texts = [b"<%d %s>" % each for each in enumerate(some([b"", b"x", word], min_size=2, max_size=8))]
    lines = [text + data.draw(st.sampled_from(endings)) for text in texts]
    last, written = data.draw(st.sampled_from([b"", b"end"])), data.draw(st.sampled_from([b"\n", b"\r\n"]))
    first, start, end, stop = sorted(some(range(len(lines) + 1), min_size=4, max_size=4))
    assume(first < stop)
    added = some([b"", b"new"], min_size=int(start == end), max_size=3)

    def typed(texts):
        return b"".join(as_text(text).encode() + written for text in texts)

    before = mark + b"".join(lines) + last
    results = [edited(before, typed(texts[first:stop]), typed(texts[first:start] + added + texts[end:stop]))]
    if b"\xe9" not in before and (b"\r" in before or written == b"\n"):  # else CRs are taken as meant
        results.append(rewritten(before, typed(texts[:start] + added + texts[end:]) + last))

    head, tail = mark + b"".join(lines[:start]), b"".join(lines[end:]) + last
    allowed = [head + b"".join(text + ending for text in added) + tail for ending in endings]
    for after in results:
        assert after in allowed or after == head.removeprefix(mark) + tail == b""


@pytest.mark.parametrize("arguments", [("write_file", "f", "b"), ("edit_file", "f", "a", "b")])
def test_mode_owner_and_extended_attributes_stay(tools, file, arguments):
    file.write_text("a")
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    file.chmod(0o6750)
    if has_attributes := hasattr(os, "setxattr"):
        os.setxattr(file, "user.origin", b"\0kept")
    before = file.stat()

    tools[arguments[0]](*arguments[1:])

    after = file.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert file.read_text() == "b"
    assert not has_attributes or os.getxattr(file, "user.origin") == b"\0kept"


@pytest.mark.parametrize("other", ["../cached", "home"])
def test_no_write_goes_through_a_hard_link_out_of_the_workspace(tools, file, other):
    file.write_text("a")
    os.link(file, file.parent / other)
    assert "keep the old contents" in tools["write_file"]("f", "b")
    assert (file.read_text(), (file.parent / other).read_text()) == ("b", "a")


@simulated
async def test_hard_links_within_the_workspace_stay_one_file_and_are_committed(bench):
    (bench.workspace / "deep").mkdir()
    (bench.workspace / "f").write_text("a")
    os.link(bench.workspace / "f", bench.workspace / "deep/twin")
    await bench.run([use("edit_file", path="f", old="a", new="b"), DONE], workspace=True)
    for folder in (bench.workspace, await bench.export(bench.task.files.snapshot)):
        assert ((folder / "deep/twin").read_text(), (folder / "f").samefile(folder / "deep/twin")) == ("b", True)
