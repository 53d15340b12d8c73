"""Opens each kind of file as a document, and writes a document back with checksums that are right."""

import json
import struct

import xxhash

from pillion.store import index, seal


def checksum(data):
    return xxhash.xxh3_64_hexdigest(data)


def text(document):
    return json.dumps(document, separators=(",", ":")).encode()


def sealed(document):
    return seal.sealed(text(document) + b"\n")


def read_manifest(checkpoint):
    return seal.opened((checkpoint / "manifest.json").read_bytes())


def write_manifest(checkpoint, document):
    (checkpoint / "manifest.json").write_bytes(sealed(document))


def read_journal(path):
    return [seal.opened(line) for line in path.read_bytes().splitlines(keepends=True)]


def write_journal(path, events):
    path.write_bytes(b"".join(map(sealed, as_list(events))))
    index.path_of(path).unlink(missing_ok=True)


def read_index(path):
    """For each block, its head and its columns."""
    with path.open("rb") as file:
        return [
            [
                [block.start, block.end, block.checksum, [list(each) for each in block.groups], block.size],
                [
                    list(block.column(file, each, at))
                    for each in block.groups
                    for at in range(index.VALUES + len(each.names))
                ],
            ]
            for block in index.blocks(file)
        ]


def write_index(path, blocks):
    data = b""
    for head, *bodies in filter(None, map(as_list, as_list(blocks))):
        data += struct.pack("<4sIQ", b"pix1", len(text(head)), xxhash.xxh3_64_intdigest(text(head))) + text(head)
        for column in (column for body in bodies for column in as_list(body)):
            values = b"".join(struct.pack("<d", each if isinstance(each, float) else 0) for each in as_list(column))
            data += xxhash.xxh3_64_digest(values) + values
    path.write_bytes(data)


def read_tensors(path):
    """The header, and the bytes after it."""
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def write_tensors(path, header, body):
    path.write_bytes(struct.pack("<Q", len(text(header))) + text(header) + body)


def read_description(path):
    return json.loads(read_tensors(path)[0]["__metadata__"]["pillion"])


def write_description(path, description):
    header, body = read_tensors(path)
    header["__metadata__"].update(pillion=json.dumps(description), pillion_checksum="0" * 16)
    write_tensors(path, header, body)
    path.write_bytes(path.read_bytes().replace(b"0" * 16, checksum(path.read_bytes()).encode(), 1))


def read_capture(path):
    """Of a file with one record: its two lines, and the bytes of its arrays."""
    header, entry, body = path.read_bytes().split(b"\n", 2)
    return [seal.opened(line + b"\n") for line in (header, entry)], body


def write_capture(path, lines, body):
    path.write_bytes(b"".join(map(sealed, as_list(lines))) + body)


def as_list(value):
    return value if isinstance(value, list) else [value]
