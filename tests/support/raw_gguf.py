"""GGUF files from sources other than ggjit: the `gguf` package, and bytes packed by hand for broken ones."""

import struct

import gguf


def write(path, tensors, fill=None, architecture="llama", **options):
    """Write with the `gguf` package. A tensor is an array, or (packed array, type); `fill(writer)` adds keys."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if fill:
        fill(writer)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def entry(name, ne, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(ne)}QIQ", len(ne), *ne, kind, offset)


def pack(keys=(), entries=(), data=b"", version=3, alignment=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(entries), len(keys)) + b"".join([*keys, *entries])
    return header + bytes(-len(header) % alignment) + data
