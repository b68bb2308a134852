"""Random mutations of valid inputs."""

import json

BYTE_TOKENS = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"'\\#!&*,-.:;<=>?|()[]{}\x1b\x80\xff"),
    *(b"\xef\xbb\xbf", b"\xed\xa0\x80", "é٣\u2028\u202e".encode(), b"\\ud800", b"\\u0000", b"::"),
    *(b"-1", b"0", b"1e999", b"nan", b"2147483648", b"9" * 30, b"9" * 5000, b"null", b"true"),
    *(b"\xff\xff\xff\x7f", b"\xff\xff\xff\xff", b"&a ", b"*a", b"<<: ", b"!!binary ", b"---\n"),
]
JSON_VALUES = [
    *(None, True, 0, 1, -1, 99, 2**31, 2**63, -(2**63), 10**400, 0.5, -0.0, 1e308, [], {}),
    *("", "x", "\0", "\ud800", "\x1b[2J\n", "nan", "x" * 5000, [[]], [None], {"": {}}),
]


def mutate_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        offset, source_offset = rng.randint(0, len(data)), rng.randint(0, len(data))
        size = rng.choice([1, 1, 2, 4, 20, 200])
        match rng.randrange(8):
            case 0:
                del data[offset : offset + size]
            case 1:
                data[offset:offset] = rng.choice(BYTE_TOKENS)
            case 2 | 3:  # in place, so that a binary format's offsets stay valid
                token = rng.choice([rng.choice(BYTE_TOKENS), rng.randbytes(1)])
                data[offset : offset + len(token)] = token
            case 4:
                data[offset : offset + size] = data[source_offset : source_offset + size]
            case 5:
                data[offset:offset] = data[source_offset : source_offset + size]
            case 6:
                token = rng.choice(
                    [data[offset : offset + min(size, 20)], rng.choice(BYTE_TOKENS)[:20]]
                )
                data[offset:offset] = token * rng.choice([70, 1000, 10_000])
            case 7:
                del data[offset:]
    return bytes(data)


def mutate_json(rng, data):
    """Mutate the JSON in `data`, usually into valid JSON, so that it passes the decoder."""
    if rng.random() < 0.2:
        return mutate_bytes(rng, data)
    root = [json.loads(data)]
    for _ in range(rng.choice([1, 1, 2, 3])):
        slots = list(_iterate_slots(root))
        container, key = rng.choice(slots)
        values = rng.choice([JSON_VALUES, [parent[slot] for parent, slot in slots]])
        same_type_values = [value for value in values if type(value) is type(container[key])]
        match rng.randrange(8):
            case 0 if container is not root:
                del container[key]
            case 1 if isinstance(container, list):
                container.insert(key, _copy_json(container[key]))
            case 2:
                depth = rng.choice([1, 150, 500])
                container[key] = json.loads("[" * depth + "]" * depth)
            case 3:
                container[key] = _copy_json(rng.choice(values))
            case _:
                container[key] = _copy_json(rng.choice(same_type_values or values))
    return json.dumps(root[0]).encode()


def _copy_json(value):
    return json.loads(json.dumps(value))


def _iterate_slots(container, depth=0):
    """Yield the container and the key of every value nested in `container`."""
    for key in range(len(container)) if isinstance(container, list) else container:
        yield container, key
        if isinstance(container[key], list | dict) and depth < 20:
            yield from _iterate_slots(container[key], depth + 1)
