"""Helpers for the tests of the command line."""

import subprocess
import sys

import gguf
from conftest import ROOT, Program
from formats_support import finish_gguf


def rewrite(source, target, keys=None, edit_tensors=None):
    """Copies a model with the `gguf` package. A key set to None is dropped."""
    reader = gguf.GGUFReader(source)
    keys = dict(keys or {})
    family = keys.pop("general.architecture", reader.fields["general.architecture"].contents())
    writer = gguf.GGUFWriter(target, family)
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")) and name not in keys:
            element = field.types[1] if len(field.types) > 1 else None
            writer.add_key_value(name, field.contents(), field.types[0], element)
    for name, value in keys.items():
        if type(value) is int and value >= 0:
            writer.add_uint32(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    tensors = {tensor.name: tensor.data.copy() for tensor in reader.tensors}
    if edit_tensors:
        edit_tensors(tensors)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    finish_gguf(writer)
    return target


def limited(kamerton, limit, *words):
    return Program("sh"), "-c", f'ulimit {limit}; exec "$@"', "sh", kamerton.path, *words


def refusal(program, *arguments, **options):
    """The one error line of a command that must fail."""
    lines = program.error(*arguments, **options).splitlines()
    errors = [line for line in lines if not line.startswith(("info: ", "warning: "))]
    assert len(errors) == 1 and errors[0].startswith("error: "), lines
    return errors[0]


def run_script(script, *arguments):
    """The words of each line that one of the project's Python scripts prints."""
    command = [sys.executable, ROOT / script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return [line.split() for line in result.stdout.splitlines()]
