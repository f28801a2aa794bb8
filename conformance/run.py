"""Checks a client against the conformance vectors. It needs only Python's standard library.

The client is a command. It reads one call a line, METHOD and then each request as JSON, and writes
one answer a line, the status code's number and then the response as JSON. Tabs separate the fields.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

VECTORS = Path(__file__).with_name("vectors.json")

_CODES = {"OK": 0, "INVALID_ARGUMENT": 3, "NOT_FOUND": 5, "RESOURCE_EXHAUSTED": 8}
_RELATIVE_TOLERANCE = 1e-12  # a cosine's last bits depend on the server's maths library
_UNCHECKED = {"server_id", "stored"}  # they depend on the server's history


def differences(expected: Any, actual: Any, path: str) -> Iterator[str]:
    match expected, actual:
        case dict(), dict():
            for key in sorted((expected.keys() | actual.keys()) - _UNCHECKED):
                # Proto3 JSON may print a field that holds its default, or leave it out.
                if key in expected or actual[key]:
                    yield from differences(expected.get(key), actual.get(key), f"{path}.{key}")
        case list(), list() if len(expected) == len(actual):
            for index, pair in enumerate(zip(expected, actual, strict=True)):
                yield from differences(*pair, f"{path}[{index}]")
        case float(), float() | int() if math.isclose(
            expected, actual, rel_tol=_RELATIVE_TOLERANCE
        ):
            pass
        case _ if expected != actual:
            yield f"{path} is {json.dumps(actual)}, not {json.dumps(expected)}"


def with_proto_names(message: dict[str, Any]) -> dict[str, Any]:
    """Proto3 JSON may spell source_x0_hat as sourceX0Hat."""
    return {re.sub("([A-Z])", r"_\1", name).lower(): value for name, value in message.items()}


def faults(vector: dict[str, Any], answer: str) -> list[str]:
    code, _, response = answer.partition("\t")
    if code != str(_CODES[vector["code"]]):
        return [f"the status is {code}, not {_CODES[vector['code']]} ({vector['code']})"]
    if vector["code"] != "OK":
        return []
    actual = json.loads(response, object_hook=with_proto_names)
    return list(differences(vector["response"], actual, "response"))


def ask(command: list[str], vectors: list[dict[str, Any]]) -> list[str]:
    """The client's answer to each vector."""
    calls = "".join(
        "\t".join([vector["method"], *map(json.dumps, vector["requests"])]) + "\n"
        for vector in vectors
    )
    client = subprocess.run(command, input=calls, stdout=subprocess.PIPE, text=True)
    answers = client.stdout.splitlines()
    if client.returncode or len(answers) != len(vectors):
        sys.exit(
            f"the client answered {len(answers)} of {len(vectors)} calls "
            f"and exited with {client.returncode}"
        )
    return answers


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=Path, default=VECTORS)
    parser.add_argument("command", nargs=argparse.PARSER, help="the client and its arguments")
    arguments = parser.parse_args()
    vectors = json.loads(arguments.vectors.read_text())
    passed = 0
    for vector, answer in zip(vectors, ask(arguments.command, vectors), strict=True):
        found = faults(vector, answer)
        passed += not found
        for fault in found:
            print(f"FAIL {vector['name']}: {fault}")
    print(f"{passed} of {len(vectors)} vectors passed")
    return int(passed < len(vectors))


if __name__ == "__main__":
    sys.exit(main())
