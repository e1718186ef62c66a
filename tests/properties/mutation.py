"""Changes to JSON that leave it well formed, since random bytes seldom get past the parser."""

import json

ODD = [
    *(None, True, 0, -1, 2**63, 10**30, 0.5, 1e308, "", " ", "x", "\0", "\ud800", "../x", "a__b", "x.g1", "語"),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59.9999999-23:59", "0001-01-01T00:00:00Z", "{", '{"content": 1}'),
    *([], [None], [[]], [{}], {}, {"": {}}),
]


def mutated(data, chance):
    """One line of `data` moved or changed. A file that is a single JSON value counts as one line."""
    lines = [data] if _parsed(data) else data.split(b"\n")
    at, other = chance.randrange(len(lines)), chance.randrange(len(lines))
    if (root := _parsed(lines[at])) and chance.random() < 0.9:
        _change(root, _parsed(lines[other]) or [None], chance)
        lines[at] = json.dumps(root[0]).encode()
    elif chance.random() < 0.5:
        lines.insert(at, lines[other])
    else:
        del lines[at]
    return b"\n".join(lines)


def _change(root, donor, chance):
    holder, key = chance.choice(list(_places(root)))
    source, name = chance.choice(list(_places(donor)))
    value = json.loads(json.dumps(chance.choice(ODD) if chance.random() < 0.6 else source[name]))
    action = chance.random()
    if action < 0.2 and holder is not root:
        del holder[key]
    elif action < 0.4 and isinstance(holder, dict):
        holder[str(name)] = value
    else:
        holder[key] = value


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


def _parsed(data):
    try:
        return [json.loads(data)] if data.count(b"[") + data.count(b"{") < 300 else None
    except ValueError:
        return None
