"""The manual's examples run, its commands parse, it lists every option, and its links resolve."""

import ast
import contextlib
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from persist import scene
from persist.cli.app import build_root_command
from persist.cli.options import environment
from tests.support.commands import PERSIST_COMMAND
from tests.support.paths import REPOSITORY_ROOT

PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
FLAG_PATTERN = re.compile(r"(?<![\w-])--?[a-z][\w-]*")
PROGRAMS = {"python": [sys.executable], "persist": PERSIST_COMMAND}

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def example_directory(tmp_path, monkeypatch, private_default_address):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY_ROOT), prepend=os.pathsep)


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY_ROOT / page).read_text(), re.S)


def extract_python_source(page):
    source = "".join(extract_code_blocks(page, "python"))
    assert source
    return source


def split_shell_commands(code_block):
    """Returns the words of each command. A quoted string may span lines."""
    lines = re.findall(r'(?:"[^"]*"|#[^\n]*|[^\n"#])+', code_block)
    commands = (command for line in lines for command in line.split(" && "))
    return [words for command in commands if (words := shlex.split(command.removesuffix("&"), comments=True))]


def run_python_examples(page):
    exec(extract_python_source(page), {})


def run_shell_example(page, marker):
    """Run the `sh` block that contains `marker`, and return all of its output.

    A command that needs its own terminal stays in the background, from its first line until the service stops.
    """
    (code_block,) = (block for block in extract_code_blocks(page, "sh") if marker in block)
    service = None
    processes = []
    with contextlib.ExitStack() as stack:
        for program, *arguments in split_shell_commands(code_block):
            if program == "pip":
                continue
            process = subprocess.Popen(
                [*PROGRAMS[program], *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
            if arguments[0] == "serve":
                service = process
            if arguments[0] in ("serve", "subscribe") or arguments == ["motion", "--json"]:
                assert process.stdout.readline().startswith(("ready", "connected"))
            else:
                assert process.wait(90) == 0, process.stdout.read()
        if service:
            service.terminate()
        output = "".join(process.communicate(timeout=90)[0] for process in processes)
        assert not any(process.returncode for process in processes), output
    return output


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_client_examples_run(page, serve, example_directory, private_default_address):
    serve(address=private_default_address)
    result = subprocess.run(
        [sys.executable, "-c", extract_python_source(page)], capture_output=True, timeout=90
    )
    assert (result.returncode, result.stderr) == (0, b"")


def test_command_examples_run(example_directory, capsys):
    assert "10,000 particles delivered" in run_shell_example("docs/commands.md", "first terminal")
    run_python_examples("docs/commands.md")
    assert capsys.readouterr().out.endswith(" 0 (10000, 1024, 3)\n")
    Path("out.npy").unlink()  # 246 MB, which pytest would keep


def test_file_example_runs(example_directory):
    np.savetxt("bank.csv", 2 * np.eye(3).reshape(1, 9), delimiter=",")
    Path("events.txt").write_text("0.5 10 20 1\n")
    run_python_examples("docs/files.md")
    assert np.load("out.npy").tolist() == [[[20, 40, 1]]]


def test_scoring_examples_run(capsys):
    run_python_examples("docs/scoring.md")
    run_python_examples("docs/motion.md")
    winner_line, *rotation_lines, first_grid_line, second_grid_line = capsys.readouterr().out.splitlines()
    assert winner_line == "1"
    assert rotation_lines
    for line in rotation_lines:
        estimate = ast.literal_eval(line.partition(")")[0] + ")")
        assert estimate == pytest.approx(scene.ANGULAR_VELOCITY_RAD_S, abs=0.05)
    window_lines = first_grid_line, second_grid_line
    assert all(
        line.startswith("({:.1f}, {:.1f}) False".format(*scene.VELOCITY_PX_S)) for line in window_lines
    )


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="the plots extra is not installed")
def test_motion_examples_run(example_directory):
    run_shell_example("docs/motion.md", "--plot motion.png")
    assert Path("motion.png").read_bytes().startswith(b"\x89PNG")
    assert "wx rad/s" in run_shell_example("docs/motion.md", "--plot-history")
    assert '"events": 20000' in run_shell_example("docs/motion.md", "rest.npy")


def resolve_command(words):
    """Returns the command or group that `words` start with, and the remaining words."""
    command = build_root_command()
    arguments = list(words)
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command = command.commands[arguments.pop(0)]
    return command, arguments


def list_flags(command):
    return {flag for option in command.params for flag in option.opts + option.secondary_opts} | {"--help"}


@for_each_page
def test_commands_in_code_blocks_parse(page):
    for code_block in extract_code_blocks(page, "sh"):
        for words in split_shell_commands(code_block):
            if "persist" in words and words[0] in ("persist", "numactl"):
                command, arguments = resolve_command(words[words.index("persist") + 1 :])
                assert not hasattr(command, "commands"), words
                command.make_context(command.name, arguments)


@for_each_page
def test_inline_commands_and_flags_exist(page):
    for mention in re.findall(r"`persist ([^`]*)`", page.read_text()):
        command, arguments = resolve_command(mention.split())
        if hasattr(command, "commands") and arguments:
            assert not re.fullmatch("[a-z]+", arguments[0]), f"unknown subcommand in {mention!r}"
        assert set(FLAG_PATTERN.findall(mention)) <= list_flags(command), mention


def test_manual_lists_exactly_the_existing_options():
    manual = "".join((REPOSITORY_ROOT / f"docs/{name}.md").read_text() for name in ("commands", "motion"))
    root = build_root_command()
    flags_of_options = [
        {*option.opts, *option.secondary_opts} for _, option in environment.iterate_options(root)
    ]
    mentioned_flags = set(FLAG_PATTERN.findall(manual))
    assert [flags for flags in flags_of_options if flags.isdisjoint(mentioned_flags)] == []
    quoted_flags = set(re.findall(r"`(--[a-z][\w-]*)", manual))
    assert quoted_flags <= list_flags(root).union(*flags_of_options)


@for_each_page
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, anchor
